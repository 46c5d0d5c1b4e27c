"""Immutable, interned trees, so that equal sizes and formulas are the same object."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from .sizes import Size, Symbol

_TERMS: dict[tuple[Any, ...], weakref.ref[Any]] = {}
_NONE: frozenset[Symbol] = frozenset()


class Term:
    """A subclass names its parts in `__match_args__`; they become its attributes."""

    __match_args__: tuple[str, ...] = ()
    parts: tuple[Any, ...]
    children: list[Term]
    free: frozenset[Symbol]
    bound: frozenset[Symbol] = _NONE  # Symbols that mean something of their own inside it.

    def __new__(cls, *parts: Any) -> Self:
        key = (cls, *parts)
        reference = _TERMS.get(key)
        term: Self | None = reference() if reference else None
        if term is None:
            term = object.__new__(cls)
            term.__dict__.update(zip(cls.__match_args__, parts), parts=parts)
            term.children = term.find_children()
            term.free = _free_in(term.children)
            term.derive()
            _TERMS[key] = weakref.ref(term, partial(_TERMS.pop, key))
        return term

    @cached_property
    def digest(self) -> int:
        """The same in every process, unlike `hash`, so it can order terms."""
        return _digest((type(self).__name__, self.parts))

    def find_children(self) -> list[Term]:
        return terms_in(self.parts)

    def derive(self) -> None:
        """Compute the attributes that follow from the parts."""

    def rebuild(self, *parts: Any) -> Any:
        """The simplest term of this kind over other parts."""
        return type(self)(*parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.parts

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.parts}"


def _digest(part: Any) -> int:
    if isinstance(part, Term):
        return part.digest
    if isinstance(part, tuple):
        return hash(tuple(map(_digest, part)))
    return part if isinstance(part, int) else zlib.crc32(str(part).encode())


def terms_in(part: Any) -> list[Term]:
    """The outermost terms in nested tuples."""
    found = []
    for item in part if isinstance(part, tuple) else (part,):
        if isinstance(item, Term):
            found.append(item)
        elif isinstance(item, tuple):
            found += terms_in(item)
    return found


def free_symbols(part: Any) -> frozenset[Symbol]:
    return _free_in(terms_in(part))


def _free_in(terms: list[Term]) -> frozenset[Symbol]:
    free = _NONE
    for term in terms:
        # Most terms can share a child's set, which saves making one and collecting it.
        if not term.free <= free:
            free = term.free if free <= term.free else free | term.free
    return free


def walk(part: Any, descend: Callable[[Term], object] = lambda _: True) -> Iterator[Term]:
    """Each distinct term under `part`, parents first, in a repeatable order."""
    seen: set[Term] = set()
    stack = terms_in(part)[::-1]
    while stack:
        term = stack.pop()
        if term not in seen:
            seen.add(term)
            yield term
            if descend(term):
                stack += term.children[::-1]


class _Replacer:
    def __init__(self, mapping: Mapping[Any, Any], touches: Callable[[Term], object]) -> None:
        self.mapping, self.done, self.touches = mapping, dict(mapping), touches

    def visit(self, item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(map(self.visit, item))
        if not isinstance(item, Term) or not self.touches(item):
            return item
        if item not in self.done:
            if item.bound and not item.bound.isdisjoint(self.mapping):
                outer = {key: new for key, new in self.mapping.items() if key not in item.bound}
                self.done[item] = substitute(item, outer)
            else:
                self.done[item] = item.rebuild(*map(self.visit, item.parts))
        return self.done[item]


def replace(part: Any, mapping: Mapping[Any, Any], touches: Callable[[Term], object]) -> Any:
    """`part` with terms swapped and simplified again. Only terms that `touches` are entered."""
    return _Replacer(mapping, touches).visit(part)


def substitution(sizes: Mapping[Symbol, Size]) -> Callable[[Any], Any]:
    """`substitute` for many parts, whose shared terms are then rebuilt once."""
    return _Replacer(sizes, lambda term: not term.free.isdisjoint(sizes)).visit


def substitute(part: Any, sizes: Mapping[Symbol, Size]) -> Any:
    """A size, formula or nested tuple of them, with sizes in place of some free symbols."""
    return substitution(sizes)(part)

"""Immutable, interned trees, so that equal sizes and formulas are the same object."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakValueDictionary

if TYPE_CHECKING:
    from .sizes import Size, Symbol

_TERMS: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


class Term:
    """A subclass names its parts in `__match_args__`; they become its attributes."""

    __match_args__: tuple[str, ...] = ()
    parts: tuple[Any, ...]
    digest: int  # The same in every process, unlike `hash`, so it can order terms.
    free: frozenset[Symbol]

    def __new__(cls, *parts: Any) -> Self:
        key = (cls, *parts)
        term: Self | None = _TERMS.get(key)
        if term is None:
            term = object.__new__(cls)
            term.__dict__.update(zip(cls.__match_args__, parts), parts=parts)
            term.digest = _digest((cls.__name__, parts))
            term.free = free_symbols(parts)
            term.derive()
            _TERMS[key] = term
        return term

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


def terms_in(part: Any) -> Iterator[Term]:
    """The outermost terms in nested tuples."""
    if isinstance(part, Term):
        yield part
    elif isinstance(part, tuple):
        for item in part:
            yield from terms_in(item)


def free_symbols(part: Any) -> frozenset[Symbol]:
    return frozenset().union(*(term.free for term in terms_in(part)))


def walk(part: Any, descend: Callable[[Term], object] = lambda _: True) -> Iterator[Term]:
    """Each distinct term under `part`, parents first, in a repeatable order."""
    seen: set[Term] = set()
    stack = list(terms_in(part))[::-1]
    while stack:
        term = stack.pop()
        if term not in seen:
            seen.add(term)
            yield term
            if descend(term):
                stack += list(terms_in(term.parts))[::-1]


def replace(part: Any, mapping: Mapping[Any, Any], touches: Callable[[Term], object]) -> Any:
    """`part` with terms swapped and simplified again. Only terms that `touches` are entered."""
    done = dict(mapping)

    def visit(item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(map(visit, item))
        if not isinstance(item, Term) or not touches(item):
            return item
        if item not in done:
            done[item] = item.rebuild(*map(visit, item.parts))
        return done[item]

    return visit(part)


def substitute(part: Any, sizes: Mapping[Symbol, Size]) -> Any:
    """A size, formula or nested tuple of them, with sizes in place of some free symbols."""
    return replace(part, sizes, lambda term: not term.free.isdisjoint(sizes))

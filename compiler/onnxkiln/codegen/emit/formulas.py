"""Searching and rewriting formulas."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.expr import Apply, Expr, Load, Reduce, When
from onnxkiln_passes.ir.sizes import Counter, Quotient, Size
from onnxkiln_passes.ir.term import substitute, walk


def counters_in(index: Sequence[Size]) -> list[Counter]:
    return [symbol for size in index if isinstance(symbol := sizes.as_symbol(size), Counter)]


def loads_in(part: Any) -> Iterator[Load]:
    return (term for term in walk(part) if isinstance(term, Load))


def formulas_in(part: Any) -> Iterator[Expr]:
    """The terms that make up a value, without those in addresses and margins."""
    terms = walk(part, lambda term: isinstance(term, Apply | When | Reduce))
    return (term for term in terms if isinstance(term, Expr))


def reductions_in(part: Any) -> list[Reduce]:
    """Each comes after those inside it."""
    found = [term for term in formulas_in(part) if isinstance(term, Reduce)]
    return sorted(found, key=lambda term: sum(isinstance(t, Reduce) for t in formulas_in(term)))


def rewritten(part: Any, change: Callable[[Expr], Expr]) -> Any:
    """`part` with `change` applied to each operation, guard and reduction, from the inside out."""
    done: dict[Expr, Expr] = {}

    def visit(item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(map(visit, item))
        if not isinstance(item, Apply | When | Reduce):
            return item
        if item not in done:
            parts = visit(item.parts)
            done[item] = change(item if parts == item.parts else item.rebuild(*parts))
        return done[item]

    return visit(part)


def coalesce(counters: Sequence[Counter], part: Any) -> tuple[list[Counter], Any]:
    """Join neighbouring counters that `part` only uses together, as one longer counter."""
    joined = list(counters[-1:])
    for outer in reversed(counters[:-1]):
        inner = joined[0]
        both = Counter(f"{outer.name}+", outer.extent * inner.extent)
        first = both.size // (inner.extent or 1)
        merged = substitute(part, {outer: first, inner: both.size - first * inner.extent})
        if any(isinstance(t, Quotient) and both in t.free for t in walk(merged)):
            joined.insert(0, outer)
        else:
            joined[0], part = both, merged
    return joined, part

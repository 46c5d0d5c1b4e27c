"""Keeps a row of costly values, such as a softmax's exponentials, for the passes that follow."""

from __future__ import annotations

from collections.abc import Sequence

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.expr import Apply, Buffer, Expr, Load, Reduce
from onnxkiln_passes.ir.sizes import Counter, Size
from onnxkiln_passes.ir.term import Term, replace, substitute, walk

from ...emit.costs import cost
from ...emit.formulas import reductions_in
from .directions import scattered_loads

_WORTH_KEEPING = 10  # Operations for an element.


def kept_rows(
    value: Expr, row: Sequence[Counter], along: Counter | None, slot: Counter | None
) -> tuple[list[tuple[Load, Expr]], Expr]:
    """The stores that fill each kept row in turn, and `value` as it reads them.

    If vectors run across rows, an element takes several places, and `slot` picks among them.
    """
    extents = tuple(counter.extent for counter in row)
    own = [counter.size for counter in row]
    stores: list[tuple[Load, Expr]] = []

    def over_row() -> list[Reduce]:
        return [term for term in reductions_in(value) if term.extents == extents]

    def is_costly(term: Expr) -> bool:
        scattered = along and scattered_loads(term, along)
        return bool(scattered) or not sizes.at_most(
            cost(term, row, reductions=False), _WORTH_KEEPING
        )

    def position(index: Sequence[Size]) -> Size:
        at = sizes.ravel(index, extents)
        return at * slot.extent + slot.size if slot else at

    while True:
        shared = (term for sum_ in over_row() for term in _common(sum_.at(own), value, row))
        if not (kept := next(filter(is_costly, shared), None)):
            return stores, value
        count = sizes.product(extents) * (slot.extent if slot else 1)
        # Each row is complete before it is read, so it need not count as changing.
        buffer = Buffer(f"row{len(stores)}", kept.dtype, (count,))
        stores.append((buffer[position(own)], kept))
        indices = [own, *([c.size for c in term.counters] for term in over_row())]
        places = {substitute(kept, dict(zip(row, i))): buffer[position(i)] for i in indices}
        value = replace(value, places, lambda term: isinstance(term, Expr))


def _common(first: Expr, second: Expr, row: Sequence[Counter]) -> list[Expr]:
    """The largest terms that vary along the row and that both always compute."""

    def plain(term: Term) -> bool:
        return isinstance(term, Apply)

    others = set(walk(second, plain))
    reached = walk(first, lambda term: plain(term) and term not in others)
    return [
        term
        for term in reached
        if isinstance(term, Expr) and term in others and not term.free.isdisjoint(row)
    ]

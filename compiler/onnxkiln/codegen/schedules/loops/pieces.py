"""Cuts a loop where its guards change, so that a concat, pad or pool tests none inside."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.expr import Expr, Lookup, Reduce, When, when
from onnxkiln_passes.ir.sizes import Counter, Poly, Size
from onnxkiln_passes.ir.term import substitute, walk

from ...emit.formulas import formulas_in, rewritten
from ...emit.lanes import lane_of


class Piece(NamedTuple):
    start: Size
    end: Size
    part: Any  # The loop's body, without the guards that this range decides.
    copies: int  # How many copies of the body further cuts may make.


class _Edge(NamedTuple):
    """`margin` holds from `position` on if it `rises`, and otherwise before it.

    On the other side it fails, unless it also depends on some `inner` counters.
    """

    margin: Poly
    position: Size
    rises: bool
    inner: list[Counter]


def guards_in(part: Any) -> list[When]:
    return [term for term in formulas_in(part) if isinstance(term, When)]


def pieces(whole: Piece, counter: Counter, later: Collection[Counter]) -> Iterator[Piece]:
    """`later` are the counters of the loops inside that of `counter`."""
    reduced = {c for t in formulas_in(whole.part) if isinstance(t, Reduce) for c in t.counters}
    margins = (margin for guard in guards_in(whole.part) for margin in guard.margins)
    edges = (_edge(margin, counter, reduced.union(later)) for margin in margins)
    if whole.copies < 2 or not (edge := next(filter(None, edges), None)):
        yield whole
        return
    cut = sizes.clamp(edge.position, whole.start, whole.end)
    sides = []
    for start, end, holds in ((whole.start, cut, not edge.rises), (cut, whole.end, edge.rises)):
        if not sizes.at_most(end, start):
            known = holds or not edge.inner
            part = _decided(whole.part, edge.margin, holds) if known else whole.part
            # The border of a window keeps its guards, however it is cut.
            cuts = bool(guards_in(part)) and (known or reduced.isdisjoint(edge.inner))
            sides.append((Piece(start, end, part, 1), known, cuts))
    open_sides = sum(cuts for *_, cuts in sides)
    for side, known, cuts in sides:
        if cuts:
            side = side._replace(copies=(whole.copies - len(sides)) // open_sides + 1)
        yield from pieces(side, counter, later) if known else [side]


def _edge(margin: Poly, counter: Counter, unbound: Collection[Counter]) -> _Edge | None:
    stride = sizes.stride_of(margin, counter)
    if not isinstance(stride, int) or not stride or lane_of(margin):
        return None
    if any(isinstance(term, Lookup) for term in walk(margin)):
        return None
    inner = [term for term in walk(margin) if isinstance(term, Counter) and term in unbound]
    least = margin - stride * counter.size
    for other in inner:
        if not isinstance(slope := sizes.stride_of(least, other), int):
            return None
        least = substitute(least, {other: 0 if slope > 0 else other.extent - 1})
    position = sizes.ceil_divide(-least, stride) if stride > 0 else least // -stride + 1
    return _Edge(margin, position, stride > 0, inner)


def _decided(part: Any, margin: Poly, holds: bool) -> Any:
    def decide(term: Expr) -> Expr:
        if not isinstance(term, When) or margin not in term.margins:
            return term
        others = [other for other in term.margins if other is not margin]
        return when(others, term.inside, term.outside) if holds else term.outside

    return rewritten(part, decide)

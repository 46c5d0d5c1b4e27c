"""Vectors whose lanes may take different branches."""

from __future__ import annotations

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.expr import (
    Expr,
    When,
    apply,
)
from onnxkiln_passes.ir.term import substitute

from .intrinsics import Patched, raw
from .lanes import Lane, lane_of
from .vector import VectorEmitter


def guarded(e: VectorEmitter, term: When, lane: Lane) -> Expr:
    result = e.local(term.dtype, lane.width)
    place = result[lane.size]
    # Dividing keeps a margin's sign, and drops the lane where the edge falls between vectors.
    coarse = [m // lane.width if lane in m.free else m for m in term.margins]
    varying = [margin for margin, rough in zip(term.margins, coarse) if lane_of(rough)]
    uniform = [rough for rough in coarse if not lane_of(rough)]

    def all_outside() -> None:
        e.store(place, term.outside)

    def lane_by_lane() -> None:
        with e.loop(lane.width) as k:
            e.store(result[k], substitute(term, {lane: k}))

    def by_the_end_lanes() -> None:
        if any(sizes.stride_of(margin, lane) is None for margin in varying):
            lane_by_lane()
            return
        ends = [[substitute(m, {lane: k}) for k in (0, lane.width - 1)] for m in varying]
        e.choose(
            [margin for pair in ends for margin in pair],
            lambda: e.store(place, term.inside),
            lambda: e.choose([sizes.maximum(*pair) for pair in ends], lane_by_lane, all_outside),
        )

    e.choose(uniform, by_the_end_lanes, all_outside)
    return e.let(place)


def patched(e: VectorEmitter, term: Patched) -> Expr:
    (rare, usual, x), lane = term.operands, lane_of(term)
    place = e.local(term.dtype, lane.width if lane else 1)[lane.size if lane else 0]
    e.store(place, usual)
    with e.when(rare):
        e.store(place, apply("select", rare, raw(term.name, x), usual))
    return e.let(place)

"""The formulas that need statements of their own: reductions and guards."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING

from onnxkiln_passes.ir import scalars, sizes
from onnxkiln_passes.ir.expr import Expr, Load, Reduce, When, apply, const
from onnxkiln_passes.ir.sizes import Counter, Size
from onnxkiln_passes.ir.term import substitute, walk

from .lanes import coalesce, cost, guess, is_dense, lane_of, lanes_in, loads_in
from .raw import Patched, raw

if TYPE_CHECKING:
    from .emitter import Emitter

_UNROLLED_COST = 64
_CHAINS = 4  # Independent accumulators, to hide the latency of each step.
_LONG_SUM = 4096  # float32 sums longer than this are added up in blocks, to keep them accurate.


def guarded(e: Emitter, term: When) -> Expr:
    lane = lane_of(term)
    result = e.local(term.dtype, lane.width if lane else 1)
    place = result[lane.size if lane else 0]

    def store(value: Expr) -> None:
        e.store(place, value)

    def lane_by_lane() -> None:
        assert lane
        with e.loop(lane.width) as k:
            e.store(result[k], substitute(term, {lane: k}))

    def inside() -> None:
        if not lane or not varying:
            store(term.inside)
        elif any(sizes.stride_of(margin, lane) is None for margin in varying):
            lane_by_lane()
        else:
            ends = [[substitute(m, {lane: k}) for k in (0, lane.width - 1)] for m in varying]
            e.choose(
                [margin for pair in ends for margin in pair],
                lambda: store(term.inside),
                lambda: e.choose(
                    [sizes.maximum(*pair) for pair in ends],
                    lane_by_lane,
                    lambda: store(term.outside),
                ),
            )

    # Dividing keeps a margin's sign, and drops the lane where the edge falls between vectors.
    coarse = [m // lane.width if lane and lane in m.free else m for m in term.margins]
    varying = [margin for margin, rough in zip(term.margins, coarse) if lane_of(rough)]
    uniform = [rough for rough in coarse if not lane_of(rough)]
    e.choose(uniform, inside, lambda: store(term.outside))
    return e.let(place)


def patched(e: Emitter, term: Patched) -> Expr:
    (rare, usual, x), lane = term.operands, lane_of(term)
    place = e.local(term.dtype, lane.width if lane else 1)[lane.size if lane else 0]
    e.store(place, usual)
    with e.when(rare):
        e.store(place, apply("select", rare, raw(term.name, x), usual))
    return e.let(place)


def dense_counter(counters: Sequence[Counter], body: Expr) -> Counter | None:
    """The counter of a reduction along which most of its loads are contiguous, if any is."""
    loads = list(loads_in(body))

    def density(counter: Counter) -> int:
        return sum(1 if is_dense(x, counter) else -1 for x in loads if counter in x.free)

    long = [counter for counter in counters if guess(counter.extent) >= 4]
    best = max(reversed(long), key=density, default=None)
    return best if best and density(best) >= 0 else None


def reduced(e: Emitter, term: Reduce) -> Expr:
    counters, body = coalesce(term.counters, term.body)
    e.hoist(body, counters)
    extents = [counter.extent for counter in counters]
    along = None if lane_of(term) else dense_counter(counters, body)
    count = sizes.product(extents)
    if not along and isinstance(work := count * cost(body), int) and 0 < work <= _UNROLLED_COST:
        points = product(*map(range, extents))  # type: ignore[arg-type]
        return _tree(term.combine, [substitute(body, dict(zip(counters, p))) for p in points])
    if along:
        return _along_lanes(e, term.combine, [c for c in counters if c is not along], along, body)
    lane = lane_of(term)
    total = _accumulator(e, term.combine, body, lane.width if lane else 1)
    _accumulate(e, term.combine, total, counters, body)
    return e.let(total)


def _accumulator(e: Emitter, combine: str, like: Expr, width: int) -> Load:
    place = e.local(like.dtype, width)[lanes_in(width)]
    e.store(place, const(scalars.identity(combine, like.dtype), like.dtype))
    return place


def _accumulate(
    e: Emitter, combine: str, total: Load, counters: Sequence[Counter], body: Expr
) -> None:
    """Adds to `total` one step at a time, with a partial sum for each block of a long axis."""
    if not counters:
        e.store(total, apply(combine, total, body))
        return
    first, *rest = counters
    lane = lane_of(total)

    def steps(into: Load, start: Size, count: Size) -> None:
        with e.loop(count) as step:
            position = e.index(start + step, first.extent)
            _accumulate(e, combine, into, rest, substitute(body, {first: position}))

    if not _needs_blocks(combine, body, first.extent):
        steps(total, 0, first.extent)
        return
    block = _LONG_SUM // 16
    with e.loop(sizes.ceil_divide(first.extent, block)) as outer:
        partial = _accumulator(e, combine, body, lane.width if lane else 1)
        steps(partial, outer * block, sizes.minimum(block, first.extent - outer * block))
        e.store(total, total + partial)


def _needs_blocks(combine: str, body: Expr, extent: Size) -> bool:
    return combine == "add" and body.dtype.is_float and not sizes.at_most(extent, _LONG_SUM // 4)


def _along_lanes(
    e: Emitter, combine: str, outer: list[Counter], along: Counter, body: Expr
) -> Expr:
    lanes = e.target.lanes(body.dtype.itemsize)
    nested = any(isinstance(term, Reduce) and along in term.free for term in walk(body))
    widths = (lanes, 1) if nested or guess(cost(body)) > 16 else (_CHAINS * lanes, lanes, 1)
    results: list[Expr] = []
    start: Size = 0
    for width in widths:
        if (count := (along.extent - start) // width) == 0:
            continue
        step = Counter(f"{along.name}/{width}", count)
        part = substitute(body, {along: start + step.size * width + lanes_in(width)})
        total = _accumulator(e, combine, body, width)
        _accumulate(e, combine, total, [*outer, step], part)
        if results:
            results[-1] = _fold(e, combine, results[-1], width)
        results = [_tree(combine, [*results, e.let(total)])]
        start += count * width
    if not results:
        return const(scalars.identity(combine, body.dtype), body.dtype)
    return _fold(e, combine, results[0], 1)


def _fold(e: Emitter, combine: str, vector: Expr, width: int) -> Expr:
    """Combine a vector's halves until it is `width` wide."""
    while (lane := lane_of(vector)) and lane.width > width:
        vector, half = e.let(vector), lane.width // 2
        vector = apply(combine, *(e.permute([vector], range(k, k + half)) for k in (0, half)))
    return vector


def _tree(combine: str, values: Sequence[Expr]) -> Expr:
    half = len(values) // 2
    if not half:
        return values[0]
    return apply(combine, _tree(combine, values[:half]), _tree(combine, values[half:]))

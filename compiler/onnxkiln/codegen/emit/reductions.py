"""The formulas that need statements of their own: reductions and guards."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import TYPE_CHECKING

from onnxkiln_passes.ir import scalars, sizes
from onnxkiln_passes.ir.dtypes import I32
from onnxkiln_passes.ir.expr import Expr, Load, Reduce, When, apply, const
from onnxkiln_passes.ir.sizes import Counter, Size
from onnxkiln_passes.ir.term import substitute

from .costs import cost
from .formulas import coalesce, loads_in
from .intrinsics import Patched, accumulated, raw
from .lanes import is_dense, lane_of, lanes_in
from .typical_sizes import guess

if TYPE_CHECKING:
    from .emitter import Emitter

_UNROLLED_COST = 64
_CHAINS = 4  # Independent accumulators, to hide the latency of each step.
_CHAINED_COST = 48
_LONG_SUM, _BLOCK = 1024, 256  # Longer float sums are added up in blocks, to keep them accurate.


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
    if (
        not along
        and isinstance(work := count * (cost(body) + 1), int)
        and 0 < work <= _UNROLLED_COST
    ):
        points = product(*map(range, extents))  # type: ignore[arg-type]
        return _tree(term.combine, [substitute(body, dict(zip(counters, p))) for p in points])
    if along:
        return _along_lanes(e, term.combine, [c for c in counters if c is not along], along, body)
    lane = lane_of(term)
    total = _accumulator(e, term.combine, body, lane.width if lane else 1)
    _accumulate(e, term.combine, {total: body}, counters)
    return e.let(total)


def _identity(combine: str, like: Expr) -> Expr:
    return const(scalars.identity(combine, like.dtype), like.dtype)


def _accumulator(e: Emitter, combine: str, like: Expr, width: int) -> Load:
    place = e.local(like.dtype, width)[lanes_in(width)]
    e.store(place, _identity(combine, like))
    return place


def _accumulate(
    e: Emitter, combine: str, bodies: Mapping[Load, Expr], counters: Sequence[Counter]
) -> None:
    """Adds each body to its total, with a partial sum for each block of a long axis."""
    if not counters:
        e.store_all((total, accumulated(combine, total, body)) for total, body in bodies.items())
        return
    first, *rest = counters
    sample = next(iter(bodies))

    def steps(totals: Iterable[Load], start: Size, count: Size) -> None:
        with e.loop(count) as step:
            position = e.index(start + step, first.extent)
            placed = substitute(tuple(bodies.values()), {first: position})
            _accumulate(e, combine, dict(zip(totals, placed)), rest)

    if first.extent == 0:
        return
    if not _needs_blocks(combine, sample, sizes.product(c.extent for c in counters)):
        steps(bodies, 0, first.extent)
        return
    inner = sizes.product(counter.extent for counter in rest)
    block = max(1, _BLOCK // max(1, inner)) if isinstance(inner, int) else 1
    lane = lane_of(sample)
    with e.loop(sizes.ceil_divide(first.extent, block)) as outer:
        partials = [_accumulator(e, combine, sample, lane.width if lane else 1) for _ in bodies]
        steps(partials, outer * block, sizes.minimum(block, first.extent - outer * block))
        _accumulate(e, combine, dict(zip(bodies, partials)), [])


def _needs_blocks(combine: str, body: Expr, extent: Size) -> bool:
    return combine == "add" and body.dtype.is_float and not sizes.at_most(extent, _LONG_SUM)


def _along_lanes(
    e: Emitter, combine: str, outer: list[Counter], along: Counter, body: Expr
) -> Expr:
    """Several vectors at a time, then one, then a last one that overlaps the one before it."""
    extent, lanes = along.extent, e.target.lanes(body.dtype.itemsize)
    if isinstance(extent, int):
        lanes = min(lanes, 1 << extent.bit_length() - 1)

    def vector(start: Size) -> Expr:
        placed: Expr = substitute(body, {along: start + lanes_in(lanes)})
        return placed

    total = _accumulator(e, combine, body, lanes)
    start: Size = 0
    if sizes.at_most(cost(body, [along]), _CHAINED_COST) and extent // (_CHAINS * lanes) != 0:
        step = Counter(f"{along.name}*", extent // (_CHAINS * lanes))
        chains = {
            _accumulator(e, combine, body, lanes): vector((step.size * _CHAINS + k) * lanes)
            for k in range(_CHAINS)
        }
        _accumulate(e, combine, chains, [*outer, step])
        e.store(total, _tree(combine, list(chains)))
        start = step.extent * _CHAINS * lanes
    step = Counter(f"{along.name}-", (extent - start) // lanes)
    _accumulate(e, combine, {total: vector(start + step.size * lanes)}, [*outer, step])
    if (rest := extent % lanes) == 0:
        return across_lanes(e, combine, e.let(total))
    last = vector(extent - lanes)
    if combine in ("add", "mul"):
        fresh = const(lanes_in(lanes), I32) >= const(lanes - rest, I32)
        last = apply("select", fresh, last, _identity(combine, body))
    e.choose(
        [extent - lanes],
        lambda: _accumulate(e, combine, {total: last}, outer),
        lambda: _one_by_one(e, combine, total, [*outer, along], body),
    )
    return across_lanes(e, combine, e.let(total))


def _one_by_one(
    e: Emitter, combine: str, total: Load, counters: Sequence[Counter], body: Expr
) -> None:
    """For rows shorter than a vector. The result takes the first lane of `total`."""
    single = _accumulator(e, combine, body, 1)
    _accumulate(e, combine, {single: body}, counters)
    first = const(total.address, I32) < 1
    e.store(total, apply("select", first, single, total))


def across_lanes(e: Emitter, combine: str, vector: Expr) -> Expr:
    """Combine a vector's halves until one element is left."""
    while lane := lane_of(vector):
        vector, half = e.let(vector), lane.width // 2
        vector = apply(combine, *(e.permute([vector], range(k, k + half)) for k in (0, half)))
    return vector


def _tree(combine: str, values: Sequence[Expr]) -> Expr:
    half = len(values) // 2
    if not half:
        return values[0]
    return apply(combine, _tree(combine, values[:half]), _tree(combine, values[half:]))

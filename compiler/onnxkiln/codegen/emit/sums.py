"""The loops of a reduction. A long float sum is added up in blocks, which keeps it accurate."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.evaluate import static
from onnxkiln_passes.ir.expr import (
    Expr,
    Load,
    const,
)
from onnxkiln_passes.ir.scalars import identity
from onnxkiln_passes.ir.sizes import Counter, Shape, Size
from onnxkiln_passes.ir.term import substitute

from .intrinsics import accumulated
from .scalar import ScalarEmitter

_LONG_SUM, _BLOCK = 1024, 256


def accumulate(
    e: ScalarEmitter, combine: str, bodies: Mapping[Load, Expr], counters: Sequence[Counter]
) -> None:
    """Combines each body, at all values of the counters, into its total, which is a local."""
    if not counters:
        e.store_all((total, accumulated(combine, total, body)) for total, body in bodies.items())
        return
    first, *rest = counters

    def steps(totals: Iterable[Load], start: Size, count: Size) -> None:
        with e.loop(count) as step:
            position = e.index(start + step, first.extent)
            placed = substitute(tuple(bodies.values()), {first: position})
            accumulate(e, combine, dict(zip(totals, placed)), rest)

    if first.extent == 0:
        return
    inner = sizes.product(counter.extent for counter in rest)
    rounds = combine == "add" and next(iter(bodies)).dtype.is_float
    if not rounds or sizes.at_most(first.extent * inner, _LONG_SUM):
        steps(bodies, 0, first.extent)
        return
    block = max(1, _BLOCK // max(1, inner)) if isinstance(inner, int) else 1
    with e.loop(sizes.ceil_divide(first.extent, block)) as outer:
        partials = [_empty_sum_like(e, total) for total in bodies]
        steps(partials, outer * block, sizes.minimum(block, first.extent - outer * block))
        accumulate(e, combine, dict(zip(bodies, partials)), [])


def in_blocks(e: ScalarEmitter, sums: Sequence[Load], blocks: Sequence[Size]) -> Iterator[Shape]:
    """Opens loops over `blocks`, in each of which a tile's `sums` start from zero.

    They are places in one local buffer, and afterwards hold the totals of all the blocks.
    """
    buffer, zero = sums[0].buffer, const(0, sums[0].dtype)
    totals = e.local(buffer.dtype, *static(buffer.shape))
    for place in sums:
        e.store(totals[place.index], zero)
    with e.loops(blocks) as block:
        yield block
        for place in sums:
            e.store(totals[place.index], totals[place.index] + place)
            e.store(place, zero)
    for place in sums:
        e.store(place, totals[place.index])


def _empty_sum_like(e: ScalarEmitter, total: Load) -> Load:
    place = e.local(total.dtype, *static(total.buffer.shape))[total.index]
    e.store(place, const(identity("add", total.dtype), total.dtype))
    return place

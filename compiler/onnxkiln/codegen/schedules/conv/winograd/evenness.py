"""Tests whether a patch is even enough for Winograd.

The transforms give every output a rounding error in proportion to the patch's largest value. That
is harmless only if each output's own window holds a value of about that size.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from itertools import product

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.dtypes import BOOL, F32, I32
from onnxkiln_passes.ir.expr import Expr, Formula, apply, const, within
from onnxkiln_passes.ir.sizes import Shape

from ....emit.emitter import Emitter
from ....emit.intrinsics import magnitude_bits
from ....emit.lanes import lanes_in
from ....emit.reductions import across_lanes
from ....emit.typical_sizes import guess
from .choice import Axis

_WIDEST_RATIO = 16  # Of the patch's largest magnitude to a window's.
_LARGEST = 2.0**100  # Above it a transform could overflow.
_UNROLLED_VECTORS = 8


def is_even(
    e: Emitter,
    axes: Sequence[Axis],
    x: Formula,
    pieces: Shape,
    pixel: Callable[[Shape, Shape], Shape],
    outputs: Shape,
) -> Expr:
    """`pixel` gives the place in `x` of a piece's point. `outputs` counts those that exist."""
    channels, points = guess(x.shape[-1]), [axis.points for axis in axes]
    width = min(e.target.lanes(), 1 << channels.bit_length() - 1)
    lane, vectors = lanes_in(width), -(-channels // width)
    together = max(n for n in range(1, _UNROLLED_VECTORS + 1) if vectors % n == 0)
    peaks = e.local(I32, *points, width)  # Of each pixel, over its channels.
    peak, highest = (e.local(I32, width)[lane] for _ in range(2))

    def scan(place: Shape) -> None:
        with e.loop(vectors // together) as step:
            firsts = [(step * together + k) * width for k in range(together)]
            values = [x[(*place, sizes.minimum(c, channels - width) + lane)] for c in firsts]
            e.store(peak, _greatest([*map(magnitude_bits, values), peak]))

    e.store(highest, const(0, I32))
    with e.loops(points) as point:
        e.store(peak, const(0, I32))
        with e.loops(pieces) as piece:
            place = pixel(piece, point)
            e.choose(within(place[1:], x.shape[1:-1]), lambda: scan(place))
        e.store(peaks[(*point, lane)], peak)
        e.store(highest, _greatest([highest, peak]))

    largest = e.let(across_lanes(e, "max", highest).bitcast(F32))
    enough = e.let((largest * (1 / _WIDEST_RATIO)).bitcast(I32))
    even = e.local(BOOL, 1)[0]
    e.store(even, largest < _LARGEST)
    with e.loops(outputs) as output:
        taps = product(*(range(axis.shared_taps) for axis in axes))
        window = [peaks[(*(i + k for i, k in zip(output, tap)), lane)] for tap in taps]
        with e.when(_greatest(window) >= enough):
            pass
        with e.otherwise():
            e.store(even, const(False, BOOL))
    return e.let(even)


def _greatest(values: Iterable[Expr]) -> Expr:
    return reduce(partial(apply, "max"), values)

"""Linear quantisation. The two directions stay whole nodes until `quantized` has matched them.

A scale and a zero point are scalars, or broadcast against the tensor at its full rank.
"""

from __future__ import annotations

from . import ops
from .dtypes import F32, I32, U8
from .expr import Expr, Formula, const
from .graph import Value
from .op import Composite, Primitive
from .sizes import Shape, Size


def centered(q: Value, zero: Value) -> Value:
    """A byte less its zero point, which is what exact products take."""
    return q.apply("center", q, zero)


def nibble_parts(
    packed: Formula, centers: Formula, scales: Formula, block: int, index: Shape
) -> tuple[Expr, Expr, Expr, Expr]:
    """For one weight: the byte that holds it, its level, and its block's center and scale."""
    row, column = index
    byte = packed[row, column // 2]
    level = (byte >> const(4 * (column % 2), U8)) & 15
    return byte, level.astype(F32), centers[row, column // block], scales[row, column // block]


@Primitive
def dequantize_nibbles(
    packed: Formula, centers: Formula, scales: Formula, *, block: int, columns: Size
) -> Formula:
    """A matrix of four-bit levels, the lower half of a byte first, in blocks along its rows."""

    def element(index: Shape) -> Expr:
        _, level, center, scale = nibble_parts(packed, centers, scales, block, index)
        return (level - center) * scale

    return Formula(F32, (packed.shape[0], columns), element)


def float_level(steps: Value, zero: Value, limits: tuple[float, float]) -> Value:
    """The nearest whole number of steps from `zero`, within `limits`. NaN gives the least."""
    low, high = limits
    level = steps.apply("round", steps) + zero.astype(steps.dtype)
    level = ops.where(level > low, level, low)
    return ops.where(level < high, level, high)


def nearest_level(steps: Value, zero: Value, limits: tuple[float, float]) -> Value:
    return float_level(steps, zero, limits).astype(zero.dtype)


@Composite
def quantize(x: Value, scale: Value, zero: Value) -> Value:
    """float32 to the integer type of `zero`."""
    return nearest_level(x / scale, zero, zero.dtype.limits)


@Composite
def dequantize(q: Value, scale: Value, zero: Value) -> Value:
    return (q.astype(I32) - zero.astype(I32)).astype(F32) * scale

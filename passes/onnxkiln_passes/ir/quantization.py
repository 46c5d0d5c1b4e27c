"""Linear quantisation. The two directions stay whole nodes until `quantized` has matched them.

A scale and a zero point are scalars, or broadcast against the tensor at its full rank.
"""

from __future__ import annotations

from . import ops
from .dtypes import F32, I16, I32
from .graph import Value
from .op import Composite


def centered(q: Value, zero: Value) -> Value:
    """`q - zero`, which cannot wrap. From 8 bits, it is what exact products take."""
    wide = I16 if q.dtype.itemsize == 1 else I32
    if zero.data is not None and not zero.data.any():
        return q.astype(wide)
    return q.astype(wide) - zero.astype(wide)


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

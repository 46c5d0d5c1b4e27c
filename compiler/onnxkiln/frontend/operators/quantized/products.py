"""Matrix products and convolutions of 8-bit tensors. Their integer sums are exact."""

from __future__ import annotations

from typing import Any

from onnxkiln_passes.ir import ops
from onnxkiln_passes.ir.dtypes import F32
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.quantization import centered, nearest_level

from ...reading.narrow_types import decode, encode, is_narrow
from ...registry import Site, converts
from ..delegation import standard
from .quantization import spread, zero_point


def _along(parameter: Value, x: Value, axis: int) -> Value:
    """One value, one for each row or column, or a tensor that already broadcasts."""
    return parameter if parameter.rank > 1 else spread(parameter, x, axis)


def _centered(q: Value, zero: Value | None, axis: int) -> Value:
    require(q.dtype.itemsize == 1, f"the operands must have 8 bits, not be {q.dtype}")
    zero = _along(zero_point(zero, q.dtype), q, axis)
    return decode(q) - decode(zero) if is_narrow(q.dtype) else centered(q, zero)


def requantize(steps: Value, zero: Value) -> Value:
    """A float32 number of the result's steps, as the type of its zero point."""
    zero = ops.reshape(zero, ())
    if is_narrow(zero.dtype):
        return encode(steps + decode(zero), zero.dtype)
    return nearest_level(steps, zero, zero.dtype.limits)


@converts("MatMulInteger", since=10)
def matmul_integer(a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Value:
    return ops.matmul(_centered(a, a_zero, -2), _centered(b, b_zero, -1))


def product_scale(a: Value, a_scale: Value, b_scale: Value) -> Value:
    """What one unit of an integer product stands for."""
    return _along(a_scale, a, -2).astype(F32) * _along(b_scale, b_scale, -1).astype(F32)


def scaled_matmul(
    a: Value, a_scale: Value, a_zero: Value | None, b: Value, b_scale: Value, b_zero: Value | None
) -> Value:
    return matmul_integer(a, b, a_zero, b_zero).astype(F32) * product_scale(a, a_scale, b_scale)


@converts("QLinearMatMul", since=10)
def qlinear_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    ratio = product_scale(a, a_scale, b_scale) / ops.reshape(y_scale, ()).astype(F32)
    return requantize(matmul_integer(a, b, a_zero, b_zero).astype(F32) * ratio, y_zero)


@converts("ConvInteger", since=10)
def conv_integer(
    x: Value, w: Value, x_zero: Value | None, w_zero: Value | None, *, node: Site, **window: Any
) -> Value:
    return standard(node, "Conv", _centered(x, x_zero, 1), _centered(w, w_zero, 0), **window)


@converts("QLinearConv", since=10)
@converts("QLinearConv", domain="com.microsoft")
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None,
    *,
    node: Site,
    channels_last: int = 0,
    **window: Any,
) -> Value:
    x = ops.move_axis(x, -1, 1) if channels_last else x
    sums = ops.move_axis(conv_integer(x, w, x_zero, w_zero, node=node, **window), 1, -1)
    sums = sums if bias is None else sums + bias
    y = requantize(sums.astype(F32) * (x_scale * w_scale / y_scale), y_zero)
    return y if channels_last else ops.move_axis(y, -1, 1)

"""To and from linearly quantised tensors: per tensor, per axis or in blocks."""

from __future__ import annotations

from onnxkiln_passes.ir import ops, sizes
from onnxkiln_passes.ir.dtypes import F32, U8, DType
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.primitives import put
from onnxkiln_passes.ir.quantization import dequantize, nearest_level, quantize
from onnxkiln_passes.ir.sizes import Size

from ...reading.narrow_types import decode, encode, integer_limits, is_narrow_integer
from ...reading.tensors import dtype_of
from ...registry import converts
from ..tensors.cast import cast


def repeat_blocks(per_block: Value, axis: int, block_size: int, length: Size) -> Value:
    """One value for each of `length` elements, from one for each block of them."""
    require(block_size > 0, "block_size must be positive")
    shape = put(per_block.shape, axis, blocks := sizes.ceil_divide(length, block_size))
    apart = ops.unsqueeze(ops.require_shape(per_block, shape, "the number of blocks"), [axis + 1])
    repeated = ops.expand(apart, put(apart.shape, axis + 1, block_size))
    return ops.narrow(ops.reshape(repeated, put(shape, axis, blocks * block_size)), axis, 0, length)


def spread(parameter: Value, x: Value, axis: int = 1, block_size: int = 0) -> Value:
    """A scale or zero point, such that it broadcasts against `x`."""
    if parameter.count == 1:
        return ops.reshape(parameter, ())
    axis = ops.normalize_axis(axis, x.rank)
    if block_size:
        require(parameter.rank == x.rank, "scales of blocks must have the rank of the data")
        return repeat_blocks(parameter, axis, block_size, x.shape[axis])
    require(parameter.rank == 1, "a scale or zero point is a number or a vector")
    return ops.reshape(parameter, put((1,) * x.rank, axis, parameter.count))


def zero_point(zero: Value | None, dtype: DType) -> Value:
    return ops.constant(0, dtype) if zero is None else zero


@converts("QuantizeLinear", since=10)
@converts("QuantizeLinear", domain="com.microsoft")
def quantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    zero = zero_point(zero, dtype_of(output_dtype) if output_dtype else U8)
    dtype = zero.dtype
    require(not output_dtype or dtype_of(output_dtype) is dtype, "the zero point has another type")
    division = dtype_of(precision) if precision else scale.dtype
    division = division if division.is_float else F32
    scale, zero = (spread(decode(each), x, axis, block_size) for each in (scale, zero))
    x, scale, zero = ops.align(x.astype(division), scale.astype(division), zero)
    if dtype.is_integer and division is F32:
        return quantize(x, scale, zero)
    steps = ops.widen((ops.widen(x) / ops.widen(scale)).astype(division))
    if dtype.is_integer:
        return nearest_level(steps, zero, dtype.limits)
    if is_narrow_integer(dtype):
        return encode(nearest_level(steps, zero, integer_limits(dtype)), dtype)
    return encode(steps + zero.astype(steps.dtype), dtype, saturate=bool(saturate))


@converts("DequantizeLinear", since=10)
@converts("DequantizeLinear", domain="com.microsoft")
def dequantize_linear(
    q: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else decode(scale).dtype
    q = decode(q)
    zero = decode(zero_point(zero, q.dtype))
    q, scale, zero = ops.align(
        q, *(spread(each, q, axis, block_size) for each in (cast(scale, F32), zero))
    )
    real = dequantize(q, scale, zero) if q.dtype.is_integer else (q - zero) * scale
    return ops.demote(real, dtype).astype(dtype)


@converts("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(x: Value) -> tuple[Value, Value, Value]:
    low, high = (
        ops.apply(extreme, ops.reshape(ops.reduce(x, extreme, range(x.rank)), ()), 0)
        for extreme in ("min", "max")
    )
    scale = ops.where(ops.equal(low, high), 1, (high - low) / 255)
    zero = nearest_level(-low / scale, ops.constant(0, U8), U8.limits)
    return quantize(x, scale, zero), scale, zero

"""Types of under 16 bits that the IR only holds as bits: float8, float6, float4, int4 and int2."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from onnxkiln_passes.ir import ops
from onnxkiln_passes.ir.dtypes import BOOL, F32, F64, I8, I32, I64, STRING, U8, DType
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value


def _numpy(dtype: DType) -> Any:
    return getattr(ml_dtypes, dtype.name)


def is_narrow(dtype: DType) -> bool:
    return dtype.kind == "opaque" and dtype is not STRING


def is_narrow_integer(dtype: DType) -> bool:
    return is_narrow(dtype) and "int" in dtype.name


def _info(dtype: DType) -> Any:
    describe: Any = ml_dtypes.iinfo if is_narrow_integer(dtype) else ml_dtypes.finfo
    return describe(_numpy(dtype))


def bit_width(dtype: DType) -> int:
    return int(_info(dtype).bits) if is_narrow(dtype) else 8 * dtype.itemsize


def integer_limits(dtype: DType) -> tuple[int, int]:
    return _info(dtype).min, _info(dtype).max


def decode(x: Value) -> Value:
    """The same numbers in an ordinary type: int8, uint8 or float32. Other types are unchanged."""
    if not is_narrow(x.dtype):
        return x
    if is_narrow_integer(x.dtype):
        spare = 8 - bit_width(x.dtype)
        return x.bitcast(U8 if x.dtype.name.startswith("u") else I8) << spare >> spare
    table = np.arange(256, dtype=np.uint8).view(_numpy(x.dtype))
    with np.errstate(invalid="ignore"):
        return ops.gather(ops.constant(table.astype(np.float32)), x.bitcast(U8))


def encode(x: Value, dtype: DType, *, saturate: bool = True, round_mode: str = "up") -> Value:
    """Floats round to the nearest, but for `round_mode` in float8e8m0.

    In an integer type that is too narrow, an integer wraps and a float becomes 0, as in ml_dtypes.
    """
    if is_narrow_integer(dtype):
        if x.dtype.is_float:
            least, greatest = integer_limits(dtype)
            x = ops.where((x > least - 1) & (x < greatest + 1), x, 0)
        code = x.astype(I32) & ((1 << bit_width(dtype)) - 1)
    else:
        x = x if x.dtype is F64 else x.astype(F32)
        if dtype.name == "float8_e8m0fnu":
            code = _power_of_two(x, saturate, round_mode)
        else:
            code = _small_float(x, dtype, saturate)
    return code.astype(U8).bitcast(dtype)


def _fields(x: Value) -> tuple[Value, int, int]:
    """The bits of a float32 or float64, its mantissa's width and its exponent's bias."""
    info = np.finfo(x.dtype.storage)
    return x.bitcast(I64 if x.dtype is F64 else I32), info.nmant, info.maxexp - 1


def _small_float(x: Value, dtype: DType, saturate: bool) -> Value:
    info = _info(dtype)
    top, infinity, nan, negative_zero = (
        int(np.array(number, np.float32).astype(_numpy(dtype)).view(np.uint8))
        for number in (info.max, np.inf, np.nan, -0.0)
    )
    is_nan = x.apply("isnan", x)
    size = ops.minimum(ops.where(is_nan, 0, abs(x)), 2 * float(info.max))
    bits, mantissa, bias = _fields(size)
    exponent = ops.maximum((bits >> mantissa) - bias, info.minexp)
    per_step = ((bias + info.nmant - exponent) << mantissa).bitcast(x.dtype)
    # A mantissa that rounds up to the next power of two carries into the exponent.
    steps = x.apply("round", size * per_step).astype(bits.dtype)
    code = steps + ((exponent - info.minexp) << info.nmant)
    code = ops.where(code > top, top if saturate else infinity, code)
    negative = _fields(x)[0] < 0
    if not negative_zero:
        negative &= code.astype(BOOL)
    return ops.where(is_nan, nan, ops.where(negative, code | 1 << info.bits - 1, code))


def _power_of_two(x: Value, saturate: bool, round_mode: str) -> Value:
    size = abs(x)
    # Scaled so that float32's subnormal numbers round as the others do.
    tiny = size < 1
    bits, mantissa, bias = _fields(ops.where(tiny, size * 2.0**32, size))
    carries = {"up": 2**mantissa - 1, "nearest": 2 ** (mantissa - 1), "down": 0}
    require(round_mode in carries, f"there is no round_mode {round_mode!r}")
    code = ((bits + carries[round_mode]) >> mantissa) - (bias - 127)
    code = ops.where(tiny, code - 32, code)
    if saturate:
        return ops.where(x.apply("isnan", x), 255, ops.clamp(code, 0, 254))
    return ops.where((code < 0) | (code > 254), 255, code)

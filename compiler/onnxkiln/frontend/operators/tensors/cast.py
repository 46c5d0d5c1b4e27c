"""Conversions between element types."""

from __future__ import annotations

from onnxkiln_passes.ir import control
from onnxkiln_passes.ir.dtypes import BOOL, F64, STRING, U8, U64, DType
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.ops import widen

from ...reading.narrow_types import bit_width, decode, encode, is_narrow
from ...reading.tensors import dtype_of
from ...registry import converts


def cast(x: Value, dtype: DType, *, saturate: int = 1, round_mode: str = "up") -> Value:
    """`x` in any other element type."""
    if x.dtype is dtype:
        return x
    if x.dtype is STRING:
        parsed = U64 if dtype.is_integer else F64
        (x,) = control.host("parse_numbers", [x], [(parsed, x.shape)], {"dtype": parsed.name})
    x = decode(x)
    if dtype is STRING:
        return control.host("format_numbers", [widen(x)], [(STRING, x.shape)], {})[0]
    if is_narrow(dtype):
        return encode(x, dtype, saturate=bool(saturate), round_mode=round_mode)
    return x.astype(dtype)


@converts("Cast", since=6)
def cast_to(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return cast(x, dtype_of(to), saturate=saturate, round_mode=round_mode)


@converts("CastLike", since=15)
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return cast(x, like.dtype, saturate=saturate, round_mode=round_mode)


@converts("BitCast", since=26)
def bit_cast(x: Value, *, to: int) -> Value:
    dtype = dtype_of(to)
    fits = bit_width(x.dtype) == bit_width(dtype) and STRING not in (x.dtype, dtype)
    require(fits, f"the bits of {x.dtype} cannot be read as {dtype}")
    x = x.astype(U8) if x.dtype is BOOL else x
    return x.bitcast(U8).astype(BOOL) if dtype is BOOL else x.bitcast(dtype)

"""Element types: their NumPy names, which artifacts use, and ONNX's numbers and names."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from ..errors import InvalidArgument, Unsupported

STRING = "string"
ONNX_NUMBERS = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    STRING: 8,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "uint32": 12,
    "uint64": 13,
    "complex64": 14,
    "complex128": 15,
    "bfloat16": 16,
    "float8_e4m3fn": 17,
    "float8_e4m3fnuz": 18,
    "float8_e5m2": 19,
    "float8_e5m2fnuz": 20,
    "uint4": 21,
    "int4": 22,
    "float4_e2m1fn": 23,
    "float8_e8m0fnu": 24,
    "uint2": 25,
    "int2": 26,
    "float6_e2m3fn": 27,
    "float6_e3m2fn": 28,
}
_IRREGULAR_ONNX_NAMES = {
    "float32": "float",
    "float64": "double",
    "float4_e2m1fn": "float4e2m1",
    "float8_e8m0fnu": "float8e8m0",
    "float6_e2m3fn": "float6e2m3",
    "float6_e3m2fn": "float6e3m2",
}
_NAMES = {key: name for name, number in ONNX_NUMBERS.items() for key in (name, number)}


def onnx_name(name: str) -> str:
    return _IRREGULAR_ONNX_NAMES.get(name, name.replace("_", ""))


@lru_cache
def name_of(dtype: np.dtype[Any]) -> str:
    return STRING if dtype.kind in "OUST" else dtype.name


def numpy_type(name: str) -> np.dtype[Any]:
    """How the user sees elements of this type. Strings are Python objects."""
    if name == STRING:
        return np.dtype(object)
    if ONNX_NUMBERS[name] < ONNX_NUMBERS["bfloat16"]:
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError as error:
        raise Unsupported(f"{name} tensors need ml_dtypes: pip install ml_dtypes") from error
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def native_type(name: str) -> np.dtype[Any]:
    """How native code sees them. Strings are handles."""
    return np.dtype(np.int64) if name == STRING else numpy_type(name)


def named(element_type: Any) -> str:
    """The name of a type that is given as ONNX's number or as anything that NumPy accepts."""
    if isinstance(element_type, int | str) and element_type in _NAMES:
        return _NAMES[element_type]
    try:
        name = name_of(np.dtype(element_type))
    except TypeError:
        name = ""
    if name not in ONNX_NUMBERS:
        raise InvalidArgument(f"{element_type!r} is not an element type of ONNX")
    return name

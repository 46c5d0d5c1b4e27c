"""ONNX's element types and tensors, as the IR's."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

import numpy as np
from onnx import TensorProto, helper

from onnxkiln_passes.ir import dtypes, ops
from onnxkiln_passes.ir.dtypes import STRING, Array, DType
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value


@cache
def dtype_of(code: int) -> DType:
    """The type with this number in `TensorProto.DataType`."""
    if code == TensorProto.STRING:
        return STRING
    require(code in helper.get_all_tensor_dtypes(), f"{code} is not an element type")
    numpy = helper.tensor_dtype_to_np_dtype(code)
    require(numpy.kind != "c", "complex numbers are not supported")
    return dtypes.opaque(numpy.name)


def code_of(dtype: DType) -> int:
    if dtype is STRING:
        return TensorProto.STRING
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype.name))


class Strings:
    """The model's distinct strings. A string tensor holds positions in this table."""

    def __init__(self) -> None:
        self.handles: dict[str, int] = {"": 0}  # So that zeros are valid strings.

    def constant(self, texts: Iterable[str] | Array) -> Value:
        array = np.array(texts if isinstance(texts, np.ndarray) else list(texts), object)
        handles = [self.handles.setdefault(text, len(self.handles)) for text in array.flat]
        return ops.constant(np.array(handles, np.int64).reshape(array.shape), STRING)


def from_array(array: Array, strings: Strings) -> Value:
    """A constant that views a NumPy or ml_dtypes array."""
    if array.dtype.kind in "OU":
        return strings.constant(array)
    dtype = dtypes.opaque(array.dtype.name)
    return ops.constant(array.view(dtype.storage), dtype)

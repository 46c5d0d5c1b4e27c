"""CUDA tensors to and from PyTorch, CuPy and the like, with no copy."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import InvalidArgument
from ..execution.native import capsule_pointer
from ..format.element_types import numpy_type
from ..system.addresses import view

DEVICE_TYPES = {"cuda": 2, "webgpu": 15}

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6
_LEGACY_STREAM = 1


class CudaMemory(NamedTuple):
    device_id: int
    address: int
    dtype: np.dtype[Any]
    shape: Sequence[int]
    owner: object  # Keeps it alive.


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def _inside(capsule: object) -> _Tensor:
    return _Tensor.from_address(capsule_pointer(capsule, b"dltensor"))


class BareCapsule:
    """Gives a capsule the methods of the object that made it."""

    def __init__(self, capsule: object) -> None:
        self._capsule, fields = capsule, _inside(capsule)
        self._device = fields.device_type, fields.device_id

    def __dlpack__(self, **_: object) -> object:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device


def export(tensor: CudaMemory) -> Any:
    """NumPy makes the capsule and its deleter, for an array that nothing ever reads."""
    is_bfloat = tensor.dtype.name == "bfloat16"
    dtype = np.dtype(np.uint16) if is_bfloat else tensor.dtype
    capsule = view(tensor.address, dtype, tensor.shape, tensor.owner).__dlpack__()
    fields = _inside(capsule)
    fields.device_type, fields.device_id = DEVICE_TYPES["cuda"], tensor.device_id
    if is_bfloat:
        fields.code = next(code for code, kind in _KINDS.items() if kind == "bfloat")
    return capsule


def take(source: Any) -> CudaMemory:
    """The owner is the unconsumed capsule, so that collecting it calls the deleter."""
    capsule = source.__dlpack__(stream=_LEGACY_STREAM)
    fields = _inside(capsule)
    if fields.lanes != 1 or fields.code not in (*_KINDS, _BOOL) or fields.bits < 8:
        raise InvalidArgument(f"DLPack's type {fields.code} of {fields.bits} bits is not supported")
    dtype = numpy_type("bool" if fields.code == _BOOL else f"{_KINDS[fields.code]}{fields.bits}")
    shape, stride = fields.shape[: fields.rank] if fields.rank else [], 1
    for axis in reversed(range(fields.rank)):
        if fields.strides and all(shape) and shape[axis] > 1 and fields.strides[axis] != stride:
            raise InvalidArgument("A tensor on a GPU must be contiguous to cross by DLPack")
        stride *= shape[axis]
    address = fields.data + fields.byte_offset
    return CudaMemory(fields.device_id, address, dtype, shape, capsule)

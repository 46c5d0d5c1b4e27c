"""Turns what users feed into native tensors, and native outputs into what they expect back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np

from ..errors import InvalidArgument
from ..format.abi import FREE_SIZE
from ..format.element_types import STRING, name_of, native_type, numpy_type, onnx_name
from ..format.manifest import Port
from .native import NativeTensor

Array = np.ndarray[Any, Any]


class StringTable:
    """The strings of one run. Native code holds handles, and equal strings have equal handles."""

    def __init__(self, constants: Sequence[str]) -> None:
        self._strings = list(constants)
        self._handles = {string: handle for handle, string in enumerate(constants)}

    def handles(self, strings: Array) -> Array:
        handles = [self._handle(string) for string in strings.ravel().tolist()]
        return np.array(handles, np.int64).reshape(strings.shape)

    def strings(self, handles: Array) -> Array:
        strings = [self._strings[handle] for handle in handles.ravel().tolist()]
        return np.array(strings, object).reshape(handles.shape)

    def _handle(self, value: object) -> int:
        string = value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
        if string not in self._handles:
            self._handles[string] = len(self._strings)
            self._strings.append(string)
        return self._handles[string]


def is_plain(port: Port) -> bool:
    """Whether the user's array is itself the native tensor."""
    return port.kind == "tensor" and not port.optional and port.dtype != STRING


def type_string(port: Port) -> str:
    """The port's type as ONNX Runtime spells it."""
    tensor = f"tensor({onnx_name(port.dtype)})"
    if port.kind == "sequence":
        inner = f"seq({tensor})"
    elif port.kind == "map":
        inner = f"map({port.key_dtype},{tensor})"
    elif port.kind == "zipmap":
        key = STRING if any(isinstance(label, str) for label in port.labels) else "int64"
        inner = f"seq(map({key},{tensor}))"
    else:
        inner = tensor
    return f"optional({inner})" if port.optional else inner


def native_tensors(port: Port) -> list[NativeTensor]:
    parts: list[tuple[str, Sequence[int]]] = [("bool", [])] if port.optional else []
    if port.kind == "sequence":
        parts += [(port.dtype, [FREE_SIZE]), ("int64", [FREE_SIZE, port.rank])]
    elif port.kind == "unranked":
        parts += [(port.dtype, [FREE_SIZE]), ("int64", [FREE_SIZE])]
    elif port.kind == "map":
        parts += [(port.key_dtype or "int64", [FREE_SIZE]), (port.dtype, [FREE_SIZE])]
    else:
        parts.append((port.dtype, _fixed_sizes(port)))
    return [NativeTensor(port.name, native_type(dtype), shape) for dtype, shape in parts]


def _fixed_sizes(port: Port) -> list[int]:
    declared = port.shape if len(port.shape) == port.rank else [None] * port.rank
    return [size if isinstance(size, int) and size >= 0 else FREE_SIZE for size in declared]


def to_native(port: Port, value: Any, table: StringTable) -> list[Array]:
    """Checks an input's type and sizes, and copies it only where it must."""
    label = f"Input {port.name!r}"
    if port.optional and value is None:
        tensors = native_tensors(port)
        return [np.zeros([max(size, 0) for size in shape], dtype) for _, dtype, shape in tensors]
    present = [np.array(True)] if port.optional else []
    if port.kind == "sequence":
        return [*present, *_join(port, value, table)]
    if port.kind == "map":
        if not isinstance(value, Mapping):
            raise InvalidArgument(f"{label} must be a dict, not {type(value).__name__}")
        keys = as_native(label, list(value), port.key_dtype or "int64", 1, table)
        return [*present, keys, as_native(label, list(value.values()), port.dtype, 1, table)]
    array = as_array(label, value, port.dtype)
    if port.rank == 0 and array.size == 1:  # ONNX Runtime takes `[x]` for a scalar.
        array = array.reshape(())
    array = as_native(label, array, port.dtype, port.rank, table)
    for axis, (size, expected) in enumerate(zip(array.shape, _fixed_sizes(port))):
        if expected not in (size, FREE_SIZE):
            raise InvalidArgument(
                f"{label} has shape {list(array.shape)}, but the model takes {list(port.shape)}: "
                f"axis {axis} must have size {expected}"
            )
    return [*present, array]


def _join(port: Port, value: Any, table: StringTable) -> list[Array]:
    if not isinstance(value, list | tuple):
        raise InvalidArgument(f"Input {port.name!r} must be a list, not {type(value).__name__}")
    items = [
        as_native(f"Item {index} of input {port.name!r}", item, port.dtype, port.rank, table)
        for index, item in enumerate(value)
    ]
    dtype = native_type(port.dtype)
    joined = np.concatenate([np.empty(0, dtype), *(item.ravel() for item in items)])
    shapes = np.array([item.shape for item in items], np.int64).reshape(len(items), port.rank)
    return [joined, shapes]


def as_native(label: str, value: Any, dtype: str, rank: int, table: StringTable) -> Array:
    """A contiguous, aligned array in native byte order."""
    array = as_array(label, value, dtype)
    if array.ndim != rank:
        raise InvalidArgument(
            f"{label} has rank {array.ndim} (shape {list(array.shape)}), but must have rank {rank}"
        )
    if dtype == STRING:
        return table.handles(array)
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, numpy_type(dtype), order="C")


def as_array(label: str, value: Any, dtype: str) -> Array:
    """Arrays must have the type already. Lists and Python scalars take it, if their values fit."""
    wanted = numpy_type(dtype)
    untyped = isinstance(value, list | tuple | int | float | str) and not hasattr(value, "dtype")
    if not untyped and not hasattr(value, "__array__"):
        raise InvalidArgument(f"{label} must be an array or a list, not {type(value).__name__}")
    try:
        array = np.asarray(value, object if untyped and dtype == STRING else None)
        if untyped and dtype != STRING and array.dtype.kind not in "OUS":
            converted = np.array(value, wanted)
            if "float" in dtype or np.array_equal(converted, array):
                return converted
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise InvalidArgument(f"{label} is not a tensor({onnx_name(dtype)}): {error}") from error
    if array.dtype != wanted and name_of(array.dtype) != dtype:
        raise InvalidArgument(
            f"{label} has type tensor({onnx_name(name_of(array.dtype))}), "
            f"but must be tensor({onnx_name(dtype)})"
        )
    return array


def from_native(port: Port, tensors: Iterator[Array], table: StringTable) -> Any:
    """The value of one output, which takes its native tensors from `tensors`."""
    present = next(tensors) if port.optional else True
    data = next(tensors)
    shapes = next(tensors).tolist() if port.kind in ("sequence", "unranked") else []
    if not present:
        return None
    if port.dtype == STRING:
        data = table.strings(data)
    if port.kind == "unranked":
        return data.reshape(shapes)
    if port.kind == "sequence":
        shapes = [[size for size in shape if size >= 0] for shape in shapes]  # -1 is no axis.
        bounds = pairwise(accumulate(map(prod, shapes), initial=0))
        return [data[begin:end].reshape(shape) for (begin, end), shape in zip(bounds, shapes)]
    if port.kind == "zipmap":
        return [dict(zip(port.labels, row)) for row in np.atleast_2d(data).tolist()]
    return data

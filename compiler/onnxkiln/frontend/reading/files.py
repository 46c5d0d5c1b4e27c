"""Reads a model and its tensors. Large weights are mapped, not copied."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto, SparseTensorProto, TensorProto, helper, load_from_string, numpy_helper

from onnxkiln_passes.ir.dtypes import Array
from onnxkiln_runtime.errors import InvalidArgument, InvalidGraph, InvalidProtobuf, NoSuchFile
from onnxkiln_runtime.format.artifact import LFS_MAGIC

from .mapped_weights import FEWEST_MAPPED_BYTES, OWN_FILE, parse_mapped
from .narrow_types import bit_width
from .tensors import dtype_of

Model: TypeAlias = str | os.PathLike[str] | bytes | ModelProto

_LFS_ADVICE = "is a Git LFS pointer, not the file itself: run `git lfs pull`"


def read_model(model: Model) -> ModelProto:
    if isinstance(model, ModelProto):
        label, proto = "the model", model
    elif isinstance(model, bytes):
        label, proto = "the model", _parse(model, "the model")
    elif isinstance(model, str | os.PathLike):
        label = os.fspath(model)
        try:
            is_large = os.path.getsize(model) >= FEWEST_MAPPED_BYTES
            content = np.memmap(model, mode="r").data if is_large else Path(model).read_bytes()
            proto = _parse(content, label)
        except OSError as error:
            raise NoSuchFile(f"cannot read {label}: {error.strerror}") from error
    else:
        raise InvalidArgument(f"a model is a path, bytes or a ModelProto, not {type(model)}")
    if not proto.HasField("graph") or not proto.opset_import:
        raise InvalidProtobuf(f"{label} is not a whole ONNX model: it lacks a graph or an opset")
    return proto


def _parse(content: bytes | memoryview, label: str) -> ModelProto:
    if not content:
        raise InvalidProtobuf(f"{label} is empty")
    if bytes(content[:64]).startswith(LFS_MAGIC):
        raise InvalidProtobuf(f"{label} {_LFS_ADVICE}")
    try:
        return (
            parse_mapped(content) if isinstance(content, memoryview) else load_from_string(content)
        )
    except DecodeError as error:
        raise InvalidProtobuf(f"{label} is not an ONNX model, or is cut short") from error


class TensorReader:
    """Gives the arrays of one model's tensors."""

    def __init__(self, model: Model, data_folder: str | os.PathLike[str] | None = None) -> None:
        """A model in memory is read as if it lay in `data_folder`."""
        in_memory = None if data_folder is None else Path(data_folder, "<model>")
        self._path = Path(model) if isinstance(model, str | os.PathLike) else in_memory
        self._files: dict[str, Array] = {}

    def dense(self, tensor: TensorProto) -> Array:
        dtype_of(tensor.data_type)
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError("a size is negative")
            if tensor.data_location == TensorProto.EXTERNAL:
                return self._external(tensor)
            return numpy_helper.to_array(tensor)
        except ValueError as error:
            raise InvalidGraph(f"tensor {tensor.name!r} is damaged: {error}") from error

    def sparse(self, tensor: SparseTensorProto) -> Array:
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        array = np.full(tuple(tensor.dims), "" if values.dtype == object else 0, values.dtype)
        try:
            if indices.ndim == 2:
                array[tuple(indices.T)] = values
            else:
                array.reshape(-1)[indices] = values
        except (IndexError, ValueError) as error:
            raise InvalidGraph(f"tensor {tensor.values.name!r} is damaged: {error}") from error
        return array

    def _external(self, tensor: TensorProto) -> Array:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = os.fsdecode(fields.get("location", "")), int(fields.get("offset", 0))
        if location not in self._files:
            self._files[location] = self._map(location)
        content = self._files[location]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        bits = bit_width(dtype_of(tensor.data_type))
        needed = -(-math.prod(tensor.dims) * bits // 8)
        length = int(fields.get("length", 0)) or needed
        if not 0 <= offset <= offset + length <= len(content):
            raise InvalidGraph(
                f"{location} is cut short: it has {len(content)} bytes, "
                f"but tensor {tensor.name!r} needs {length} from offset {offset}"
            )
        if length != needed:
            raise ValueError(f"its type and shape take {needed} bytes, not {length}")
        data = content[offset : offset + length]
        if bits >= 8 and length > 1:
            return data.view(dtype).reshape(tuple(tensor.dims))
        # Several elements share a byte.
        packed = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes())
        return numpy_helper.to_array(packed)

    def _map(self, location: str) -> Array:
        if self._path is None:
            raise InvalidArgument(f"the model keeps weights in {location!r}: pass it as a path")
        path = self._path if location == OWN_FILE else self._path.parent / location
        if not any(path.resolve().is_relative_to(home) for home in _homes(self._path)):
            raise InvalidGraph(f"external data {location!r} lies outside the model's folder")
        if not path.is_file():
            raise NoSuchFile(f"{path} is missing: it holds the weights of {self._path}")
        try:
            content = np.memmap(path, mode="r") if path.stat().st_size else np.empty(0, np.uint8)
        except OSError as error:
            raise NoSuchFile(f"cannot read {path}: {error.strerror}") from error
        if content[: len(LFS_MAGIC)].tobytes() == LFS_MAGIC:
            raise InvalidGraph(f"{path} {_LFS_ADVICE}")
        return np.asarray(content)


def _homes(model: Path) -> Iterator[Path]:
    """The folders in which a model's external data may lie, once links are followed."""
    folder = model.parent.resolve()
    yield folder
    yield (target := model.resolve().parent)
    # Hugging Face's HUB/REPOSITORY/snapshots link into REPOSITORY/blobs, and on to HUB/blobs/XX.
    for repository in (parent.parent for parent in folder.parents if parent.name == "snapshots"):
        yield from (repository / "blobs", repository.parent / "blobs")
    if target.parent.name == "blobs":
        yield target.parent

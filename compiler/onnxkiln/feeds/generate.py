"""Seeded inputs of sensible sizes, guessed from the names and types of a model's inputs."""

from __future__ import annotations  # Or numpy.random would be imported for every command.

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxkiln_runtime.errors import InvalidArgument
from onnxkiln_runtime.format.element_types import STRING, numpy_type
from onnxkiln_runtime.format.manifest import Port

SEQUENCE_LENGTH, IMAGE_SIDE, SAMPLE_RATE = 64, 224, 16000
WORDS = ("one", "two", "three", "four")


def generate_feeds(ports: Sequence[Port], sizes: Mapping[str, int]) -> dict[str, Any]:
    """A value for each port that needs one. `sizes` chooses free sizes by name."""
    ports = [port for port in ports if not port.default]
    sizes = guess_sizes(ports) | dict(sizes)
    shapes = [shape_of(port, sizes) for port in ports]
    length = next((shape[1] for shape in shapes if len(shape) > 1), 1)
    rng = np.random.default_rng(0)
    feeds: dict[str, Any] = {}
    for port, shape in zip(ports, shapes):
        try:
            tensor = _elements(port, shape, length, rng).astype(numpy_type(port.dtype))
        except (MemoryError, ValueError) as error:
            raise InvalidArgument(f"Cannot make input {port.name!r} of {shape}: {error}") from error
        if port.kind == "map":
            keys = WORDS if port.key_dtype == STRING else range(len(WORDS))
            feeds[port.name] = dict(zip(keys, tensor.ravel().tolist()))
        else:
            feeds[port.name] = [tensor] if port.kind == "sequence" else tensor
    return feeds


def guess_sizes(ports: Sequence[Port]) -> dict[str, int]:
    """A value for each free size, by its name."""
    sizes: dict[str, int] = {}
    for port in ports:
        for axis, size in enumerate(_named_shape(port)):
            if isinstance(size, str) and not port.default:
                sizes.setdefault(size, _guess_size(port, axis, size.lower()))
    return sizes


def shape_of(port: Port, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes[size] if isinstance(size, str) else size for size in _named_shape(port))


def _named_shape(port: Port) -> list[int | str]:
    """Inputs that are declared alike share their unnamed sizes."""
    declared = port.shape or [None] * port.rank
    fixed = [size if isinstance(size, int) else "?" for size in declared]
    return [
        f"{axis} of {fixed}" if size in (None, "") else size for axis, size in enumerate(declared)
    ]


def _guess_size(port: Port, axis: int, name: str) -> int:
    # An empty cache keeps a decoder's sizes consistent: its total length is then the new tokens'.
    if "past" in name and "+" not in name:
        return 0
    if "batch" in name:
        return 1
    if "sample" in name and axis:
        return SAMPLE_RATE
    if re.search("seq|len|token|total|source", name):
        return SEQUENCE_LENGTH
    if axis == 0 or _is_recurrent_state(port):
        return 1
    if port.rank == 4:
        is_channel = "channel" in name or (axis == 1 and port.shape[3:] not in ([3], (3,)))
        return 3 if is_channel else IMAGE_SIDE
    return SEQUENCE_LENGTH


def _is_recurrent_state(port: Port) -> bool:
    """Its one free size is the batch, which follows the layers."""
    match port.shape:
        case [int(layers), _, int()]:
            return layers > 1
    return False


def _elements(
    port: Port, shape: tuple[int, ...], length: int, rng: np.random.Generator
) -> NDArray[Any]:
    name = port.name.lower()
    if port.dtype == STRING:
        return np.array(rng.choice(WORDS, shape))
    if "mask" in name:
        return np.ones(shape)
    if "float" in port.dtype or "complex" in port.dtype:
        return rng.random(shape, np.float32)
    if port.dtype == "bool" or "type" in name:
        return np.zeros(shape)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape)
    if "len" in name:
        return np.full(shape, length)
    if name == "sr" or "rate" in name:
        return np.full(shape, SAMPLE_RATE)
    # Bytes are pixels or quantised values. Wider integers may index a table of any size.
    return rng.integers(0, 128 if port.dtype.endswith("int8") else 2, shape)

"""Seeded inputs of sensible sizes, guessed from the names and types of a model's inputs."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxkiln_runtime.element_types import STRING, numpy_type
from onnxkiln_runtime.errors import InvalidArgument
from onnxkiln_runtime.manifest import Port

SEQUENCE_LENGTH, IMAGE_SIDE, SAMPLE_RATE = 64, 224, 16000
WORDS = ("one", "two", "three", "four")


def generate_feeds(ports: Sequence[Port], sizes: Mapping[str, int]) -> dict[str, Any]:
    """A value for each port that needs one. `sizes` chooses free sizes by name."""
    ports = [port for port in ports if not port.default]
    named = dict(sizes)
    shapes = [_choose_shape(port, named) for port in ports]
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


def _choose_shape(port: Port, named: dict[str, int]) -> tuple[int, ...]:
    """A size whose name is in `named` keeps that value, and a new name is added to it."""
    shape = []
    for axis, size in enumerate(port.shape or [None] * port.rank):
        if not isinstance(size, int):
            guess = _guess_size(port, axis, (size or "").lower())
            size = named.setdefault(size, guess) if size else guess
        shape.append(size)
    return tuple(shape)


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
    if axis == 0:
        return 1
    if port.rank == 4:
        is_channel = "channel" in name or (axis == 1 and port.shape[3:] not in ([3], (3,)))
        return 3 if is_channel else IMAGE_SIDE
    return SEQUENCE_LENGTH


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

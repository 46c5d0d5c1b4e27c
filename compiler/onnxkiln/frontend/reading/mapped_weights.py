"""Parses a large model without copying its weights: they become external data of its own file."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

OWN_FILE = "."  # The location of such data.
FEWEST_MAPPED_BYTES = 1 << 16

_VARINT, _SIZED = 0, 2  # Protobuf's wire types.
_FIXED_WIDTHS = {1: 8, 5: 4}


def parse_mapped(content: memoryview) -> ModelProto:
    def merge(
        message: Any, start: int, end: int, number: int, special: Callable[..., None]
    ) -> None:
        """Protobuf parses every field but the large ones with this `number`."""
        merged = start
        for field, begin, payload, stop in _fields(content, start, end):
            if field == number and stop - payload >= FEWEST_MAPPED_BYTES:
                message.MergeFromString(bytes(content[merged:begin]))
                special(message, payload, stop)
                merged = stop
        message.MergeFromString(bytes(content[merged:end]))

    def graph(model: ModelProto, start: int, end: int) -> None:
        merge(model.graph, start, end, GraphProto.INITIALIZER_FIELD_NUMBER, initializer)

    def initializer(graph: GraphProto, start: int, end: int) -> None:
        tensor, places = graph.initializer.add(), list[tuple[int, int]]()
        merge(
            tensor, start, end, TensorProto.RAW_DATA_FIELD_NUMBER, lambda _, *at: places.append(at)
        )
        if places and tensor.data_location != TensorProto.EXTERNAL:
            offset, stop = places[-1]
            tensor.data_location = TensorProto.EXTERNAL
            del tensor.external_data[:]
            for key, value in (
                ("location", OWN_FILE),
                ("offset", offset),
                ("length", stop - offset),
            ):
                tensor.external_data.add(key=key, value=str(value))

    model = ModelProto()
    merge(model, 0, len(content), ModelProto.GRAPH_FIELD_NUMBER, graph)
    return model


def _fields(content: memoryview, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and where it begins, where its payload does, and where both stop."""
    while (begin := at) < end:
        tag, payload = _varint(content, at, end)
        if (kind := tag & 7) == _SIZED:
            size, payload = _varint(content, payload, end)
            at = payload + size
        elif kind == _VARINT:
            _, at = _varint(content, payload, end)
        else:
            at = payload + _FIXED_WIDTHS.get(kind, end)
        if at > end:
            raise DecodeError("a field is cut short")
        yield tag >> 3, begin, payload, at


def _varint(content: memoryview, at: int, end: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(content[at : min(at + 10, end)]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    raise DecodeError("a number is cut short")

"""What an ONNX model holds, and which of its nodes onnxkiln lacks."""

from collections import Counter
from pathlib import Path
from typing import Any

import onnx

from onnxkiln.frontend.reading.files import TensorReader, read_model
from onnxkiln.frontend.reading.graphs import Decoder, opsets_of
from onnxkiln.frontend.reading.tensors import Strings
from onnxkiln.frontend.translation.library import Library


def describe_model(path: Path) -> dict[str, Any]:
    proto = read_model(path)
    opsets = opsets_of(proto.opset_import)
    decoder = Decoder(TensorReader(path), Strings(), opsets)
    graph = decoder.graph(proto.graph)
    kinds = Counter(f"{node.domain}::{node.op_type}".removeprefix("::") for node in graph.walk())
    inputs = [info for info in proto.graph.input if info.name not in graph.constants]
    return {
        "producer": f"{proto.producer_name} {proto.producer_version}".strip(),
        "opsets": {domain or "ai.onnx": version for domain, version in opsets.items()},
        "inputs": [_describe_value(info) for info in inputs],
        "outputs": [_describe_value(info) for info in proto.graph.output],
        "operators": dict(kinds.most_common()),
        "unsupported": Library(decoder, proto.functions, ()).lacking(graph),
    }


def _describe_value(info: onnx.ValueInfoProto) -> dict[str, Any]:
    dims = info.type.tensor_type.shape.dim
    shape = [d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in dims]
    return {"name": info.name, "type": _spell(info.type), "shape": shape, "has_default": False}


def _element(code: int) -> str:
    return str(onnx.TensorProto.DataType.Name(code)).lower()


def _spell(type_: onnx.TypeProto) -> str:
    """As ONNX Runtime does."""
    match type_.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({_element(type_.tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({_spell(type_.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_spell(type_.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element(type_.map_type.key_type)},{_spell(type_.map_type.value_type)})"
    return "unknown"

"""Finds what each node means: a user's operator, a function, a converter or a schema's body."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import defs, helper

from onnxkiln_passes.ir import control, dtypes
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_runtime.api.custom_ops import CustomOp
from onnxkiln_runtime.errors import InvalidGraph, Unsupported

from .. import operators
from ..reading.graphs import Attribute, Decoder, SourceGraph, SourceNode, standard_domain
from ..reading.tensors import code_of
from ..registry import Converter, find_converter
from ..values.containers import Item, form_of

NEWEST_OPSET = 29
_NODES_NAMED = 3


def find_schema(domain: str, op_type: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, opset, domain)
    except defs.SchemaError:
        return None


def has_body(schema: Any) -> bool:
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def _is_too_new(node: SourceNode) -> bool:
    """Whether the operator may have changed its meaning since the converters were written."""
    if node.domain or node.opset <= NEWEST_OPSET:
        return False
    schema = find_schema("", node.op_type, node.opset)
    unknown = node.opset > defs.onnx_opset_version()
    return unknown or schema is None or schema.since_version > NEWEST_OPSET


class Library:
    def __init__(
        self, decoder: Decoder, functions: Sequence[onnx.FunctionProto], custom: Sequence[CustomOp]
    ) -> None:
        operators.register_all()
        self._decoder = decoder
        self._custom = {(standard_domain(op.domain), op.op_type): op for op in custom}
        self._functions = {
            (standard_domain(f.domain), f.name, f.overload): decoder.function(f, f.attribute_proto)
            for f in functions
        }

    def find(self, node: SourceNode) -> CustomOp | SourceGraph | Converter | None:
        return (
            self._custom.get((node.domain, node.op_type))
            or self._functions.get((node.domain, node.op_type, node.overload))
            or find_converter(node.domain, node.op_type, node.opset)
        )

    def lacking(self, graph: SourceGraph) -> dict[str, list[str]]:
        """Each operator that is not supported, with the names of its nodes."""
        lacking: dict[str, list[str]] = defaultdict(list)
        checked: set[SourceGraph] = set()

        def visit(body: SourceGraph, callers: tuple[SourceGraph, ...]) -> None:
            checked.add(body)
            for node in body.walk():
                meaning = self.find(node)
                if isinstance(meaning, SourceGraph):
                    if meaning in callers:
                        raise InvalidGraph(f"function {node.op_type!r} calls itself")
                    if meaning not in checked:
                        visit(meaning, (*callers, meaning))
                elif not isinstance(meaning, CustomOp) and (
                    _is_too_new(node)
                    or not (meaning or has_body(find_schema(node.domain, node.op_type, node.opset)))
                ):
                    name = f"{node.domain}::{node.op_type}".removeprefix("::")
                    lacking[f"{name} (opset {node.opset})"].append(node.name)

        visit(graph, ())
        return dict(lacking)

    def require_support(self, graph: SourceGraph) -> None:
        if lacking := self.lacking(graph):
            lines = [f"  {name}: {_some(nodes)}" for name, nodes in sorted(lacking.items())]
            raise Unsupported("\n".join(["these operators are not supported:", *lines]))

    def schema_body(
        self, node: SourceNode, inputs: Sequence[Item | None], attributes: Mapping[str, Attribute]
    ) -> SourceGraph:
        """The definition that ONNX gives of this node, in other operators."""
        schema: Any = find_schema(node.domain, node.op_type, node.opset)
        require(has_body(schema), "this form of the operator is not supported")
        defaults = [a.default_value for a in schema.attributes.values() if a.default_value.type]

        def closest(versions: Sequence[int]) -> int:
            return max((v for v in versions if v <= node.opset), default=min(versions))

        if schema.has_function:
            body = schema.get_function_with_opset_version(closest(schema.function_opset_versions))
        else:
            call = helper.make_node(node.op_type, node.inputs, node.outputs, domain=node.domain)
            for name, attribute in attributes.items():
                call.attribute.append(attribute.proto)
                call.attribute[-1].name = name
            body = schema.get_context_dependent_function_with_opset_version(
                closest(schema.context_dependent_function_opset_versions),
                call.SerializeToString(),
                [_type_of(item).SerializeToString() for item in inputs],
            )
        require(body, "its inputs or attributes are not valid")
        function = onnx.FunctionProto.FromString(body)
        del function.output[len(node.outputs) :]
        return self._decoder.function(function, defaults)


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NODES_NAMED} more" if len(names) > _NODES_NAMED else ""
    return f"node{'s' * (len(names) > 1)} {', '.join(map(repr, names[:_NODES_NAMED]))}{more}"


def _type_of(item: Item | None) -> onnx.TypeProto:
    if item is None:
        return onnx.TypeProto()
    code = code_of(form_of(item).dtype)
    if isinstance(item, Value):
        shape = [size if isinstance(size, int) else None for size in item.shape]
        return helper.make_tensor_type_proto(code, shape)
    return helper.make_sequence_type_proto(helper.make_tensor_type_proto(code, None))


def call_custom(op: CustomOp, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Item]:
    if not op.results:
        results = op.function(*inputs, **attributes)
        return [results] if isinstance(results, Value) else list(results)
    require(all(isinstance(x, Value) for x in inputs), "each input must be given, as a tensor")
    types = [
        (inputs[r].dtype, inputs[r].rank) if isinstance(r, int) else (dtypes.opaque(r[0]), r[1])
        for r in op.results
    ]
    config = {
        name: value.data.tolist() if isinstance(value, Value) and value.data is not None else value
        for name, value in attributes.items()
    }
    shaped = [(dtype, [None] * rank) for dtype, rank in types]
    return list(control.host(op.name, inputs, shaped, config))

"""A model's graphs with their attributes decoded, and only the nodes that count, in order."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import onnx
from onnx import AttributeProto, defs, helper

from onnxkiln_passes.ir.graph import Value
from onnxkiln_runtime.errors import InvalidGraph
from onnxkiln_runtime.format.manifest import as_text

from .files import TensorReader
from .tensors import Strings, from_array


class Attribute(NamedTuple):
    proto: AttributeProto
    value: Any


@dataclass(frozen=True, eq=False)
class SourceNode:
    name: str
    domain: str
    op_type: str
    overload: str
    opset: int
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Attribute]

    @property
    def graphs(self) -> list[SourceGraph]:
        return [a.value for a in self.attributes.values() if isinstance(a.value, SourceGraph)]

    @property
    def reads(self) -> set[str]:
        return {*self.inputs, *(name for graph in self.graphs for name in graph.captures)} - {""}

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op_type})"


@dataclass(eq=False)
class SourceGraph:
    """A graph, or the body of a function."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    nodes: Sequence[SourceNode]
    constants: dict[str, Value] = field(default_factory=dict)
    input_ranks: Sequence[int] = ()  # As declared.
    defaults: Mapping[str, Attribute] = field(default_factory=dict)  # A function's.
    input_shapes: Sequence[Sequence[int]] = ()  # As declared, with 0 for a free size.

    def __post_init__(self) -> None:
        needed, live = set(self.outputs), []
        for node in reversed(_in_order(self.nodes)):
            if not needed.isdisjoint(node.outputs):
                needed |= node.reads
                live.append(node)
        self.nodes = live[::-1]
        made = {name for node in live for name in node.outputs}
        self.captures = needed - made - {*self.inputs, *self.constants}

    def walk(self) -> Iterator[SourceNode]:
        for node in self.nodes:
            yield node
            for graph in node.graphs:
                yield from graph.walk()


def _in_order(nodes: Sequence[SourceNode]) -> list[SourceNode]:
    """Each node after those it reads from, and otherwise in the model's order."""
    makers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if makers.setdefault(name, index) != index:
                raise InvalidGraph(f"{nodes[makers[name]]} and {node} both make {name!r}")
    waits = [{makers[name] for name in node.reads if name in makers} for node in nodes]
    readers: list[list[int]] = [[] for _ in nodes]
    for index, sources in enumerate(waits):
        for source in sources:
            readers[source].append(index)
    ready, order = [index for index, sources in enumerate(waits) if not sources], []
    while ready:
        done = heapq.heappop(ready)
        order.append(nodes[done])
        for index in readers[done]:
            waits[index].remove(done)
            if not waits[index]:
                heapq.heappush(ready, index)
    for node, sources in zip(nodes, waits):
        if sources:
            raise InvalidGraph(f"{node} depends on a cycle in the graph")
    return order


def standard_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else as_text(domain)


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {standard_domain(entry.domain): entry.version for entry in imports}


@dataclass(frozen=True)
class Decoder:
    tensors: TensorReader
    strings: Strings
    opsets: Mapping[str, int]

    def graph(self, graph: onnx.GraphProto, more_outputs: Sequence[str] = ()) -> SourceGraph:
        constants = {tensor.name: self._value(tensor) for tensor in graph.initializer}
        constants |= {t.values.name: self._value(t) for t in graph.sparse_initializer}
        return SourceGraph(
            [port.name for port in graph.input],
            [*(port.name for port in graph.output), *more_outputs],
            [self._node(node) for node in graph.node],
            constants,
            [len(port.type.tensor_type.shape.dim) for port in graph.input],
            input_shapes=[
                [dim.dim_value for dim in port.type.tensor_type.shape.dim] for port in graph.input
            ],
        )

    def function(
        self, function: onnx.FunctionProto, defaults: Iterable[AttributeProto]
    ) -> SourceGraph:
        opsets = {**self.opsets, **opsets_of(function.opset_import)}
        inner = Decoder(self.tensors, self.strings, opsets)
        nodes = [inner._node(node) for node in function.node]
        return SourceGraph(
            list(function.input), list(function.output), nodes, defaults=inner._attributes(defaults)
        )

    def _node(self, node: onnx.NodeProto) -> SourceNode:
        domain = standard_domain(node.domain)
        decoded = SourceNode(
            as_text(node.name or next(filter(None, node.output), node.op_type)),
            domain,
            as_text(node.op_type),
            node.overload,
            self.opsets.get(domain, 1),
            list(node.input),
            list(node.output),
            self._attributes(node.attribute),
        )
        _check_attribute_types(decoded)
        return decoded

    def _attributes(self, protos: Iterable[AttributeProto]) -> dict[str, Attribute]:
        return {
            as_text(proto.name): Attribute(
                proto,
                None if proto.ref_attr_name else self._value(helper.get_attribute_value(proto)),
            )
            for proto in protos
        }

    def _value(self, raw: Any) -> Any:
        match raw:
            case bytes():
                return raw.decode(errors="surrogateescape")
            case list():
                return tuple(map(self._value, raw) if raw and not _is_number(raw[0]) else raw)
            case onnx.TensorProto():
                return from_array(self.tensors.dense(raw), self.strings)
            case onnx.SparseTensorProto():
                return from_array(self.tensors.sparse(raw), self.strings)
            case onnx.GraphProto():
                return self.graph(raw)
        return raw


@cache
def _attribute_types(domain: str, op_type: str, opset: int) -> dict[str, str]:
    try:
        schema: Any = defs.get_schema(op_type, opset, domain)
    except (defs.SchemaError, TypeError):
        return {}
    return {name: attribute.type.name for name, attribute in schema.attributes.items()}


def _check_attribute_types(node: SourceNode) -> None:
    """Python would take the text "0" for true. An integer may stand for a float."""
    for name, (proto, value) in node.attributes.items():
        wanted = _attribute_types(node.domain, node.op_type, node.opset).get(name)
        if not wanted or proto.ref_attr_name:
            continue
        given = AttributeProto.AttributeType.Name(proto.type)
        is_empty_list = isinstance(value, tuple) and not value and wanted.endswith("S")
        if wanted not in (given, given.replace("INT", "FLOAT")) and not is_empty_list:
            raise InvalidGraph(f"{node}: attribute {name!r} must be {wanted}, not {given}")


def _is_number(item: object) -> bool:
    return isinstance(item, int | float)

"""Walks a graph, and builds the IR of each node."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial

from onnxkiln_passes.ir.errors import IRError
from onnxkiln_runtime.api.custom_ops import CustomOp

from ..control.blame import blaming
from ..control.flow import Choice, Items, Results
from ..control.subgraph import Subgraph
from ..reading.graphs import Attribute, SourceGraph, SourceNode
from ..reading.tensors import Strings
from ..registry import Converter, Site
from ..values.containers import Item
from .forks import Task, Values, Walk
from .library import Library, call_custom
from .specialize import Inputs, annotations_of, specialized


@dataclass(frozen=True)
class Scope:
    values: Values = field(default_factory=ChainMap)
    attributes: Mapping[str, Attribute] = field(default_factory=dict)  # Of the function call.
    owner: SourceNode | None = None  # The node that a schema's body stands for.

    def child(self, values: Mapping[str, Item | None]) -> Scope:
        return replace(self, values=self.values.new_child(dict(values)))

    def __getitem__(self, name: str) -> Item | None:
        try:
            return self.values[name] if name else None
        except KeyError:
            raise IRError(f"nothing makes the value {name!r}") from None


class Translator:
    def __init__(self, library: Library, strings: Strings) -> None:
        self._library, self._strings = library, strings

    def run(self, graph: SourceGraph, scope: Scope) -> Items:
        """Builds the graph's nodes, and gives its outputs."""

        @cache
        def last_readers() -> dict[str, int]:
            reads = (*(node.reads for node in graph.nodes), {*graph.outputs} - {""})
            return {name: index for index, names in enumerate(reads) for name in names}

        def needed_after(index: int, name: str) -> bool:
            return last_readers().get(name, index) > index

        walk = Walk(scope.values)
        try:
            for index, node in enumerate(graph.nodes):
                blamed, convert = scope.owner or node, partial(self._convert, node, scope)
                with blaming(blamed):
                    walk.add(Task(node, blamed, convert, partial(needed_after, index)))
            walk.finish()
        except IRError:
            walk.discard()
            raise
        return [scope[name] for name in graph.outputs]  # type: ignore[misc]

    def _subgraph(self, graph: SourceGraph, scope: Scope) -> Subgraph:
        return Subgraph(graph, lambda values: self.run(graph, scope.child(values)))

    def _convert(self, node: SourceNode, scope: Scope, values: Values) -> Results:
        scope = scope if values is scope.values else replace(scope, values=values)
        attributes = dict(self._attributes(node, scope))
        meaning = self._library.find(node)

        def build(inputs: Inputs) -> Results:
            if isinstance(meaning, CustomOp):
                return call_custom(meaning, inputs, {k: a.value for k, a in attributes.items()})
            if isinstance(meaning, Converter):
                site = Site(node.name, node.op_type, node.opset, node.outputs, self._strings)
                keywords = {_snake_case(k): a.value for k, a in attributes.items() if k[:1] != "_"}
                results = meaning(inputs, keywords, site)
                if results[0] is not NotImplemented:
                    return results[0] if isinstance(results[0], Choice) else results
            body, owner = meaning, scope.owner
            if not isinstance(body, SourceGraph):
                body, owner = self._library.schema_body(node, inputs, attributes), owner or node
            inner = Scope(attributes={**body.defaults, **attributes}, owner=owner)
            return self._subgraph(body, inner)(*inputs)

        annotations: tuple[str, ...] = ("Item",) if isinstance(meaning, SourceGraph) else ("Value",)
        if isinstance(meaning, Converter):
            annotations = annotations_of(meaning.function)
        return specialized(node, annotations, [scope[name] for name in node.inputs], build)

    def _attributes(self, node: SourceNode, scope: Scope) -> Iterator[tuple[str, Attribute]]:
        for name, (proto, value) in node.attributes.items():
            if proto.ref_attr_name:
                if proto.ref_attr_name not in scope.attributes:
                    continue
                proto, value = scope.attributes[proto.ref_attr_name]
            if isinstance(value, SourceGraph):
                value = self._subgraph(value, scope)
            yield name, Attribute(proto, value)


@cache
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()

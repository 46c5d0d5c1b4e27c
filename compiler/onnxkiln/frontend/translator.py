"""Walks a graph, and builds the IR of each node."""

from __future__ import annotations

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial

from onnxkiln_passes.ir.builder import current
from onnxkiln_passes.ir.errors import IRError, require
from onnxkiln_passes.ir.graph import Origin
from onnxkiln_passes.ir.sizes import Size
from onnxkiln_runtime.custom_ops import CustomOp
from onnxkiln_runtime.errors import Unsupported

from . import flow
from .containers import Item
from .flow import Arm, Choice, Items, RanksDiffer, Rest
from .library import Library, call_custom
from .registry import Converter, Site
from .source import Attribute, SourceGraph, SourceNode
from .tensors import Strings

# Each fork builds the rest of a graph twice, so their cost can double with each one.
_MOST_FORKS = 200

# What Python raises when a converter is given attributes or ranks that make no sense.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class _NodeError(IRError):
    """An error that already names its node."""


class UnsupportedNode(Unsupported):
    """A refusal that already names its node."""


@dataclass(frozen=True)
class Scope:
    values: ChainMap[str, Item | None] = field(default_factory=ChainMap)
    attributes: Mapping[str, Attribute] = field(default_factory=dict)  # Of the function call.
    owner: SourceNode | None = None  # The node that a schema's body stands for.

    def child(self, values: Mapping[str, Item | None]) -> Scope:
        return replace(self, values=self.values.new_child(dict(values)))

    def __getitem__(self, name: str) -> Item | None:
        try:
            return self.values[name] if name else None
        except KeyError:
            raise IRError(f"nothing makes the value {name!r}") from None


@dataclass(frozen=True)
class Subgraph:
    """A graph, with the values around it. Calling it builds its nodes."""

    translator: Translator
    graph: SourceGraph
    scope: Scope

    def __call__(self, *arguments: Item | None) -> Items:
        try:
            return self.arm(*arguments)(list)
        except RanksDiffer:
            raise Unsupported("the rank of a result of its graph depends on the run") from None

    def arm(self, *arguments: Item | None) -> Arm:
        names = self.graph.inputs
        require(len(arguments) <= len(names), f"its graph takes {len(names)} inputs")
        values = {**dict.fromkeys(names), **self.graph.constants, **dict(zip(names, arguments))}
        return lambda rest: self.translator.run(self.graph, self.scope.child(values), rest)


class Translator:
    def __init__(self, library: Library, strings: Strings) -> None:
        self._library, self._strings = library, strings
        self._forks = 0
        self._decided: dict[Size, int] = {}  # The conditions of the arms around this point.

    def run(self, graph: SourceGraph, scope: Scope, rest: Rest, start: int = 0) -> Items:
        """Build the nodes from `start` on, and then `rest` from the graph's outputs."""
        for index in range(start, len(graph.nodes)):
            node = graph.nodes[index]

            def carry_on(results: Items) -> Items:
                return self.run(graph, scope.child(_named(node, results)), rest, index + 1)

            with _blaming(scope.owner or node):
                results = self._convert(node, scope)
                if isinstance(results, Choice):
                    choice = results
                    try:
                        results = self._choose(choice, list)
                    except RanksDiffer:
                        return self._fork(choice, carry_on)
                scope.values.update(_named(node, results))
        return rest([scope[name] for name in graph.outputs])  # type: ignore[misc]

    def _fork(self, choice: Choice, rest: Rest) -> Items:
        self._forks += 1
        if self._forks > _MOST_FORKS:
            raise Unsupported("the ranks of too many tensors depend on the run")
        return self._choose(choice, rest)

    def _choose(self, choice: Choice, rest: Rest) -> Items:
        condition = self._decided.get(choice.condition, choice.condition)

        def follow(arm: Arm, outcome: int) -> Items:
            outer, self._decided = self._decided, {**self._decided, condition: outcome}
            try:
                return arm(rest)
            finally:
                self._decided = outer

        sides = partial(follow, choice.then, 1), partial(follow, choice.otherwise, 0)
        return flow.branch(condition, *sides)

    def _convert(self, node: SourceNode, scope: Scope) -> Items | Choice:
        inputs = [scope[name] for name in node.inputs]
        attributes = dict(self._attributes(node, scope))
        meaning, owner = self._library.find(node), scope.owner
        if isinstance(meaning, CustomOp):
            return call_custom(meaning, inputs, {k: a.value for k, a in attributes.items()})
        if isinstance(meaning, Converter):
            site = Site(node.name, node.op_type, node.opset, node.outputs, self._strings)
            keywords = {_snake_case(k): a.value for k, a in attributes.items() if k[:1] != "_"}
            results = meaning(inputs, keywords, site)
            if results[0] is not NotImplemented:
                return results[0] if isinstance(results[0], Choice) else results
        if not isinstance(meaning, SourceGraph):
            meaning, owner = self._library.schema_body(node, inputs, attributes), owner or node
        inner = Scope(attributes={**meaning.defaults, **attributes}, owner=owner)
        body = Subgraph(self, meaning, inner).arm(*inputs)
        return Choice(1, body, body)

    def _attributes(self, node: SourceNode, scope: Scope) -> Iterator[tuple[str, Attribute]]:
        for name, (proto, value) in node.attributes.items():
            if proto.ref_attr_name:
                if proto.ref_attr_name not in scope.attributes:
                    continue
                proto, value = scope.attributes[proto.ref_attr_name]
            if isinstance(value, SourceGraph):
                value = Subgraph(self, value, scope)
            yield name, Attribute(proto, value)


def _named(node: SourceNode, results: Items) -> dict[str, Item]:
    require(not any(node.outputs[len(results) :]), f"it has only {len(results)} outputs")
    return dict(zip(node.outputs, results))


@cache
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


@contextmanager
def _blaming(node: SourceNode) -> Iterator[None]:
    """Attribute what is built, and what goes wrong, to `node`."""
    builder = current()
    outer, builder.origins = builder.origins, (Origin(node.name, node.op_type),)
    try:
        yield
    except (_NodeError, UnsupportedNode):
        raise
    except Unsupported as error:
        raise UnsupportedNode(f"{node}: {error}") from error
    except IRError as error:
        raise _NodeError(f"{node}: {error}") from error
    except _MALFORMED as error:
        raise _NodeError(f"{node}: its inputs or attributes are not valid ({error})") from error
    finally:
        builder.origins = outer

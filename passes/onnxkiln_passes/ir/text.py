"""Prints the IR's text form, which `parse` reads. The same program always gives the same text."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import primitives
from .dtypes import Array
from .graph import Block, Function, Node, Value
from .op import is_literal
from .sizes import Symbol
from .term import free_symbols

# Longer constants are shown by their type alone, unless they are literals.
SHOWN_ELEMENTS = 32


def print_function(function: Function, *, origins: bool = False) -> str:
    """With `origins`, a comment on each line names the model's nodes that it came from."""
    printer = _Printer(origins)
    printer.block(function.body, "func main", "")
    signed = sorted(symbol.name for symbol in printer.symbols if symbol.signed)
    heading = [f"signed {', '.join(signed)}"] if signed else []
    return "\n".join([*heading, *printer.weights, *printer.lines, ""])


def _element(item: Array) -> str:
    if item.dtype.kind == "f" and np.isnan(item):
        usual = item.tobytes() == np.array(np.nan, item.dtype).tobytes()
        return "nan" if usual else f"bits({item.view(f'u{item.itemsize}')})"
    return str(item[()])


class _Printer:
    def __init__(self, origins: bool) -> None:
        self.origins = origins
        self.lines: list[str] = []
        self.weights: list[str] = []
        self.names: dict[Value, str] = {}
        self.symbols: set[Symbol] = set()

    def attr(self, attr: Any) -> str:
        if isinstance(attr, tuple):
            return f"[{', '.join(map(self.attr, attr))}]"
        self.symbols |= free_symbols(attr)
        return json.dumps(attr) if isinstance(attr, str) else str(attr)

    def type(self, value: Value) -> str:
        return f"{value.dtype}{self.attr(value.shape)}"

    def define(self, values: Sequence[Value]) -> str:
        for value in values:
            self.names[value] = f"%{len(self.names) - len(self.weights)}"
        return ", ".join(f"{self.names[value]}: {self.type(value)}" for value in values)

    def use(self, value: Value) -> str:
        data = value.data
        if data is None or value in self.names:
            return self.names.get(value, "%undefined")
        if data.dtype == object:
            return f"{self.type(value)}({', '.join(map(self.attr, data.flat))})"
        if is_literal(value) or data.size <= SHOWN_ELEMENTS:
            items = data.flat[: 1 if is_literal(value) else None]
            return f"{self.type(value)}({', '.join(_element(np.asarray(x)) for x in items)})"
        self.names[value] = f"%w{len(self.weights)}"
        self.weights.append(f"weights {self.names[value]}: {self.type(value)}")
        return self.names[value]

    def block(self, block: Block, heading: str, indent: str) -> None:
        self.lines.append(f"{indent}{heading}({self.define(block.params)}) {{")
        for node in block.nodes:
            self.node(node, indent + "  ")
        self.lines.append(f"{indent}  return {', '.join(map(self.use, block.results))}".rstrip())
        self.lines.append(indent + "}")

    def node(self, node: Node, indent: str) -> None:
        name, attrs = node.op.name, dict(node.attrs)
        if node.op is primitives.elementwise:
            name = attrs.pop("fn")
            attrs = {key: attr for key, attr in attrs.items() if attr is not None}
        arguments = [self.use(x) for x in node.operands]
        arguments += [f"{key}={self.attr(attrs[key])}" for key in sorted(attrs)]
        results = f"{self.define(node.results)} = " if node.results else ""
        line = f"{indent}{results}{name}({', '.join(arguments)})"
        if self.origins and node.origins:
            line += f"  # {json.dumps([origin.name or origin.op_type for origin in node.origins])}"
        self.lines.append(line)
        for region in node.regions:
            self.block(region, "region", indent + "  ")

"""A graph as a converter gets it: something to call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from onnxkiln_passes.ir.errors import require

from ..reading.graphs import SourceGraph
from ..values.containers import Item
from .flow import Items


@dataclass(frozen=True)
class Subgraph:
    """Calling it builds its nodes, which may also read the values around it."""

    graph: SourceGraph
    build: Callable[[Mapping[str, Item | None]], Items]  # Takes its inputs and constants.

    def __call__(self, *arguments: Item | None) -> Items:
        names = self.graph.inputs
        require(len(arguments) <= len(names), f"its graph takes {len(names)} inputs")
        return self.build(
            {**dict.fromkeys(names), **self.graph.constants, **dict(zip(names, arguments))}
        )

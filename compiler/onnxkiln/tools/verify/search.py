"""Finds the first node that diverges, and the smallest model around it that still does.

Each trial compiles a model that ends at one node. Exposing every tensor at once would be quicker,
but would switch off the very fusions and rewrites that are under suspicion.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxkiln.frontend.reading.graphs import SourceNode
from onnxkiln.tools.verify.parts import Whole
from onnxkiln.tools.verify.reference import Reference
from onnxkiln_runtime import OnnxKilnError

MOST_SINGLE_CUTS = 24

# From a model's inputs to the reference's outputs, and the places of those that we get wrong.
Comparison = Callable[[dict[str, Any]], tuple[list[Any], list[int]]]


@dataclass
class Search:
    whole: Whole
    feeds: dict[str, Any]
    compare: Callable[[Path], Comparison]  # Compiles a model.
    scratch: Path  # Where trial models are written.

    def first_wrong_tensor(self, wrong: str) -> str:
        """A tensor that `wrong` depends on, or itself, whose node reads only right tensors."""
        tried: set[str] = set()
        cleared: set[SourceNode] = set()
        while True:
            *earlier, last = self.whole.needed_for([wrong])
            reads = {name for node in (*earlier, last) for name in node.reads} - tried
            # Bisect. What lies above a right tensor is presumed right, unless `last` reads it.
            suspects = [
                name
                for node in earlier
                for name in node.outputs
                if name in reads and (node not in cleared or name in last.reads)
            ]
            if not suspects:
                return wrong
            tried.add(middle := suspects[len(suspects) // 2])
            if self._reproduces(middle, self.feeds):
                wrong = middle
            else:
                cleared.update(self.whole.needed_for([middle]))

    def smallest_values(self, wrong: str) -> dict[str, Any]:
        """The inputs, and as many inner tensors as can be given while `wrong` stays wrong."""
        nodes = self.whole.needed_for([wrong])
        varying = self.whole.varying(self.feeds)
        near = [node for node in self._by_distance(nodes) if not varying.isdisjoint(node.outputs)]
        values, count = self.feeds, 1
        while count < len(near):
            if cut := self._cut_to(near[:count], wrong, varying):
                values = cut
                break
            count *= 2
        kept = near[:count]
        for node in kept[:0:-1] if len(kept) <= MOST_SINGLE_CUTS else ():
            fewer = [other for other in kept if other is not node]
            if cut := self._cut_to(fewer, wrong, varying):
                kept, values = fewer, cut
        return values

    def reference_values(self, names: Sequence[str]) -> dict[str, Any]:
        values = {name: self.feeds[name] for name in names if name in self.feeds}
        if inner := [name for name in dict.fromkeys(names) if name not in values]:
            feeds = self.whole.save_part(self.scratch, inner, self.feeds)
            values.update(zip(inner, Reference(self.scratch).run(feeds)))
        return values

    def _cut_to(
        self, nodes: Sequence[SourceNode], wrong: str, varying: set[str]
    ) -> dict[str, Any] | None:
        """The values under which `nodes` alone get `wrong` wrong, if they do."""
        made = {name for node in nodes for name in node.outputs}
        inner = varying & self.whole.makers.keys()
        edge = sorted({name for node in nodes for name in node.reads & inner} - made)
        try:
            arrays = self.reference_values(edge)
        except OnnxKilnError:
            return None
        values = self.feeds | arrays
        are_tensors = all(isinstance(array, np.ndarray) for array in arrays.values())
        return values if are_tensors and self._reproduces(wrong, values) else None

    def _reproduces(self, name: str, values: dict[str, Any]) -> bool:
        try:
            feeds = self.whole.save_part(self.scratch, [name], values)
            return bool(self.compare(self.scratch)(feeds)[1])
        except OnnxKilnError:  # Not every cut is a model that both engines take.
            return False

    def _by_distance(self, nodes: Sequence[SourceNode]) -> list[SourceNode]:
        """`nodes`, by how many steps they lie above the last."""
        distance = {nodes[-1]: 0}
        for node in reversed(nodes):
            for name in node.reads & self.whole.makers.keys():
                maker = self.whole.makers[name]
                distance[maker] = min(distance.get(maker, len(nodes)), distance[node] + 1)
        return sorted(nodes, key=distance.__getitem__)

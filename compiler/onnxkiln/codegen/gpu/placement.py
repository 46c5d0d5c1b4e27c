"""Puts a transfer wherever a value crosses between the host's memory and the device's.

Control flow stays on the host, so what a block takes and gives is in the host's memory. Uploads
come as early and downloads as late as they can, which leaves long unbroken runs of launches.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from onnxkiln_passes.ir import primitives
from onnxkiln_passes.ir.control import FUSED
from onnxkiln_passes.ir.graph import Block, Function, Node, Value
from onnxkiln_passes.ir.kinds import VIEWS, viewed
from onnxkiln_passes.ir.op import Op, TensorOp

UPLOAD, DOWNLOAD = Op("upload"), Op("download")


class Placement:
    def __init__(self, function: Function, runs_on_device: Callable[[Node], bool]) -> None:
        """Rewrites `function`."""
        self.resident: dict[Value, int] = {}  # The device's values, numbered.
        self.host_reads = Counter[Value]()
        self.twins: dict[Value, Value] = {}  # A value's copy on the other side.
        self._runs_on_device = runs_on_device
        # For each value, its block so far as groups of nodes, and its producer's group.
        self._homes: dict[Value, tuple[list[list[Node]], list[Node]]] = {}
        self._place(function.body)

    def _place(self, block: Block) -> None:
        groups: list[list[Node]] = [[]]
        self._homes |= dict.fromkeys(block.params, (groups, groups[0]))
        for node in block.nodes:
            on_device, group = False, list[Node]()
            if node.op not in VIEWS:
                if node.op is FUSED or isinstance(node.op, TensorOp):
                    on_device = self._runs_on_device(node)
                else:
                    for region in node.regions:
                        self._place(region)
                node.use([self._fetch(x, on_device, group) for x in node.operands])
            groups.append([*group, node])
            self._homes |= dict.fromkeys(node.results, (groups, groups[-1]))
            if on_device:
                self.resident[node.result] = len(self.resident)
        views: list[Node] = []
        block.use([self._fetch(x, False, views) for x in block.results])
        block.nodes = [node for group in (*groups, views) for node in group]

    def _fetch(self, x: Value, on_device: bool, before: list[Node]) -> Value:
        """`x`, on the side that reads it. Nodes that only this reader needs go in `before`."""
        base = viewed(x)
        if base.data is not None or (base in self.resident) == on_device:
            self.host_reads[base] += not on_device
            return x
        if base not in self.twins:
            groups, own = self._homes[base]
            groups.append([])
            self.twins[base] = self._transfer(base, own if on_device else groups[-1])
        base = self.twins[base]
        self.host_reads[base] += not on_device
        if base.shape == x.shape:
            return base
        before.append(Node(primitives.reshape, [base], {"shape": x.shape}, [x.type]))
        return before[-1].result

    def _transfer(self, x: Value, nodes: list[Node]) -> Value:
        op = DOWNLOAD if x in self.resident else UPLOAD
        nodes.append(Node(op, [x], {}, [x.type]))
        if op is UPLOAD:
            self.resident[nodes[-1].result] = len(self.resident)
        return nodes[-1].result

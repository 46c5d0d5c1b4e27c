"""Makes the region of a kernel, and finds nodes in one."""

from __future__ import annotations

from collections.abc import Sequence

from . import primitives as p
from .control import FUSED
from .graph import Block, Node, Value
from .op import is_literal


def extract(nodes: Sequence[Node], results: Sequence[Value] = ()) -> tuple[Block, list[Value]]:
    """A closed copy of `nodes`, with kernels among them opened up, and the values it takes.

    It gives `results`, by default those of the last node.
    """
    inside = {x for node in nodes for x in node.results}
    used = dict.fromkeys(x for node in nodes for x in node.operands)
    operands = [x for x in used if x not in inside and not is_literal(x)]
    region = Block([Value(x.type) for x in operands])
    copies = dict(zip(operands, region.params))

    def copy(node: Node) -> Sequence[Value]:
        arguments = [copies.get(x, x) for x in node.operands]
        if node.op is not FUSED:
            types = [node.result.type]
            region.nodes.append(Node(node.op, arguments, node.attrs, types, (), node.origins))
            return region.nodes[-1].results
        (body,) = node.regions
        copies.update(zip(body.params, arguments))
        for step in body.nodes:
            copies.update(zip(step.results, copy(step)))
        return [copies[x] for x in body.results]

    for node in nodes:
        copies.update(zip(node.results, copy(node)))
    region.use([copies[x] for x in results or nodes[-1].results])
    return region, operands


def downstream(body: Block, source: Value) -> list[Node]:
    """The nodes that depend on `source`."""
    reached, nodes = {source}, []
    for node in body.nodes:
        if not reached.isdisjoint(node.operands):
            reached.add(node.result)
            nodes.append(node)
    return nodes


def gate_slices(body: Block, source: Value) -> list[Node]:
    """The slices of `source`, or of what it becomes."""
    return [node for node in downstream(body, source) if node.op is p.slice]


def cell_states(result: Value) -> Sequence[Value]:
    """What lies side by side along the last axis of a cell's result: mostly, just itself."""
    node = result.producer
    joins = node and node.op is p.concat and node.attrs["axis"] == result.rank - 1
    return node.operands if node and joins else [result]

"""Makes the region of a kernel, and finds nodes in one."""

from __future__ import annotations

from collections.abc import Sequence

from . import primitives as p
from .graph import Block, Node, Value
from .op import is_literal


def extract(nodes: Sequence[Node]) -> tuple[Block, list[Value]]:
    """A closed copy of `nodes` that gives the last one's result, and the values it takes."""
    inside = {node.result for node in nodes}
    used = dict.fromkeys(x for node in nodes for x in node.operands)
    operands = [x for x in used if x not in inside and not is_literal(x)]
    region = Block([Value(x.type) for x in operands])
    copies = dict(zip(operands, region.params))
    for node in nodes:
        arguments = [copies.get(x, x) for x in node.operands]
        region.nodes.append(
            Node(node.op, arguments, node.attrs, [node.result.type], (), node.origins)
        )
        copies[node.result] = region.nodes[-1].result
    region.use([region.nodes[-1].result])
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

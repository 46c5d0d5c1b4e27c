"""Runs each splice as late as it can, so that it is the last user of the tensor that it extends."""

from __future__ import annotations

from ..ir.control import SPLICE
from ..ir.graph import Function, Node, Value
from .memory import uses


def sink_splices(function: Function) -> None:
    for block in function.body.blocks():
        if any(map(_extends, block.nodes)):
            block.nodes[:] = _reordered(block.nodes)


def _extends(node: Node) -> bool:
    return node.op is SPLICE and len(node.operands) > 1


def _reordered(nodes: list[Node]) -> list[Node]:
    waiting: dict[Value, Node] = {}
    order: list[Node] = []
    for node in nodes:
        order += [waiting.pop(x) for x in uses(node) if x in waiting]
        if _extends(node):
            waiting[node.result] = node
        else:
            order.append(node)
    return [*order, *waiting.values()]

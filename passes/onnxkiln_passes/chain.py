"""Joins a convolution's kernel with that of the depthwise convolution which alone reads it."""

from __future__ import annotations

from .fuse import POINTWISE, extract, is_anchor
from .ir import primitives as p
from .ir.control import FUSED
from .ir.dtypes import F32
from .ir.graph import Function, Node

_LONGEST_FILTER = 64


def is_depthwise(node: Node) -> bool:
    if node.op is not p.conv or node.operands[0].dtype.itemsize == 1:
        return False
    *_, length, depth, filters = node.operands[1].shape
    return depth == 1 and filters == node.attrs["groups"] != 1 and length in range(_LONGEST_FILTER)


def chain_depthwise(function: Function) -> None:
    for block in list(function.body.blocks()):
        absorbed, here = set(), set(block.nodes)
        for position, node in enumerate(block.nodes):
            if (first := _expansion_before(node)) and first in here:
                block.nodes[position] = _join(first, node)
                absorbed.add(first)
        block.nodes = [node for node in block.nodes if node not in absorbed]


def _sole_anchor(kernel: Node | None) -> Node | None:
    anchors = (
        list(filter(is_anchor, kernel.regions[0].nodes)) if kernel and kernel.op is FUSED else []
    )
    return anchors[0] if len(anchors) == 1 else None


def _expansion_before(kernel: Node) -> Node | None:
    spread = _sole_anchor(kernel)
    if not spread or not is_depthwise(spread) or spread.operands[0] not in kernel.regions[0].params:
        return None
    param = spread.operands[0]
    between = kernel.operands[kernel.regions[0].params.index(param)]
    expand = _sole_anchor(first := between.producer)
    if (
        not first
        or not expand
        or expand.op is not p.conv
        or len(between.users) + len(param.users) > 2
    ):
        return None
    *taps, channels, _ = expand.operands[1].shape
    after = {expand.result}
    for node in first.regions[0].nodes:
        if not after.isdisjoint(node.operands):
            if node.op not in POINTWISE:
                return None
            after.add(node.result)
    fits = (
        between.rank == 4
        and expand.result.type == between.type
        and between.dtype is F32
        and expand.attrs["groups"] == 1
        and all(0 not in x.shape for x in (*expand.operands, between))
        # A larger filter over many channels gains more from Winograd's method.
        and (taps == [1, 1] or channels in range(5))
    )
    return first if fits else None


def _join(first: Node, second: Node) -> Node:
    for kernel in (first, second):
        for param, operand in zip(kernel.regions[0].params, kernel.operands):
            param.replace_with(first.regions[0].results[0] if operand is first.result else operand)
    region, operands = extract([*first.regions[0].nodes, *second.regions[0].nodes])
    joined = Node(
        FUSED, operands, {}, [second.result.type], [region], first.origins + second.origins
    )
    second.result.replace_with(joined.result)
    first.unlink()
    second.unlink()
    return joined

"""The kinds of node that passes and schedules both tell apart."""

from __future__ import annotations

from . import composites, sizes
from . import primitives as p
from .control import FUSED
from .graph import Node, Value
from .op import Composite, TensorOp

POINTWISE = (p.elementwise, composites.gelu)
VIEWS = (p.reshape, p.relabel)

_MOST_FUSED_PARTS = 64
_LONGEST_FILTER = 64


def viewed(x: Value) -> Value:
    """The value whose memory `x` is."""
    while x.producer and x.producer.op in VIEWS:
        x = x.producer.operands[0]
    return x


def is_kernel(node: Node) -> bool:
    """Whether a schedule computes the node. The host code carries out all others."""
    return node.op is FUSED or (isinstance(node.op, TensorOp) and node.op not in VIEWS)


def is_anchor(node: Node) -> bool:
    reduces = node.op in (p.reduce, p.matmul, p.conv) or isinstance(node.op, Composite)
    return reduces and node.op not in POINTWISE


def is_wide_concat(node: Node) -> bool:
    """Such a concat is a kernel of its own, because its formula would be too long."""
    return node.op is p.concat and len(node.operands) > _MOST_FUSED_PARTS


def stands_alone(node: Node) -> bool:
    """Whether a node that has a formula is a kernel of its own all the same."""
    return node.op is p.write_rows or is_wide_concat(node)


def is_depthwise(node: Node) -> bool:
    if node.op is not p.conv or node.operands[0].dtype.itemsize == 1:
        return False
    *taps, depth, filters = node.operands[1].shape
    short = taps[-1] in range(_LONGEST_FILTER) and sizes.product(taps) in range(_LONGEST_FILTER**2)
    return depth == 1 and filters == node.attrs["groups"] != 1 and short

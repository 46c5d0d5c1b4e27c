"""Joins pairs of kernels that one schedule runs together, so that what lies between stays in cache.

The pairs are a convolution and a depthwise one, and a product and the cell that combines its gates.
"""

from __future__ import annotations

from collections.abc import Callable

from ..ir import primitives as p
from ..ir.control import FUSED
from ..ir.dtypes import F32
from ..ir.graph import Block, Function, Node, Value
from ..ir.kinds import POINTWISE, is_anchor, is_depthwise
from ..ir.regions import downstream, extract, gate_slices


def chain_depthwise(function: Function) -> None:
    _chain(function, _expands_for_depthwise)


def chain_gates(function: Function) -> None:
    _chain(function, _makes_gates)


def _chain(function: Function, fits: Callable[[Node, Node, Block, Value], bool]) -> None:
    """`fits` takes the first kernel, its anchor, the second's body, and the value that it reads."""
    for block in list(function.body.blocks()):
        absorbed, here = set(), set(block.nodes)
        for position, second in enumerate(block.nodes):
            params = second.regions[0].params if second.op is FUSED else ()
            for x, param in zip(second.operands, params):
                first = x.producer
                anchor = _pointwise_from(first) if first in here and len(x.users) == 1 else None
                if first and anchor and fits(first, anchor, second.regions[0], param):
                    block.nodes[position] = _join(first, second)
                    absorbed.add(first)
                    break
        block.nodes = [node for node in block.nodes if node not in absorbed]


def _pointwise_from(kernel: Node | None) -> Node | None:
    """A kernel's one anchor, if each of its elements becomes the same element of the result."""
    if not kernel or kernel.op is not FUSED:
        return None
    match list(filter(is_anchor, kernel.regions[0].nodes)):
        case [anchor] if anchor.result.shape == kernel.result.shape:
            pointwise = all(n.op in POINTWISE for n in downstream(kernel.regions[0], anchor.result))
            filled = all(0 not in x.shape for x in (*anchor.operands, anchor.result))
            return anchor if pointwise and filled else None
    return None


def _expands_for_depthwise(_: Node, expand: Node, body: Block, between: Value) -> bool:
    anchors = list(filter(is_anchor, body.nodes))
    if expand.op is not p.conv or len(anchors) != 1 or not is_depthwise(anchors[0]):
        return False
    *taps, channels, _filters = expand.operands[1].shape
    return (
        anchors[0].operands[0] is between
        and len(between.users) == 1
        and between.rank == 4
        and between.dtype is expand.result.dtype is F32
        and expand.attrs["groups"] == 1
        # A larger filter over many channels gains more from Winograd's method.
        and (taps == [1, 1] or channels in range(5))
    )


def _makes_gates(first: Node, product: Node, body: Block, gates: Value) -> bool:
    if product.op is not p.matmul or any(map(is_anchor, body.nodes)):
        return False
    (region,), slices, after = first.regions, gate_slices(body, gates), downstream(body, gates)
    variable = [param for param, x in zip(region.params, first.operands) if x.data is None]
    varying = {
        *variable,
        *(node.result for param in variable for node in downstream(region, param)),
    }
    if product.operands[1] in varying or len(slices) < 2 or set(slices) != set(gates.users):
        return False
    shape, columns = slices[0].result.shape, gates.shape[-1]
    if not isinstance(units := shape[-1], int) or not isinstance(columns, int) or not units:
        return False
    joins = (last := body.nodes[-1]).op is p.concat and last.attrs["axis"] == gates.rank - 1
    return (
        product.result.dtype.itemsize == gates.dtype.itemsize == 4
        and shape[:-1] == gates.shape[:-1]
        and columns % units == 0
        and all(
            set(x.attrs["steps"]) == {1} and x.attrs["starts"][-1] in range(0, columns, units)
            for x in slices
        )
        and all(
            (node.op in POINTWISE or node in slices) and node.result.shape == shape
            for node in after[: len(after) - joins]
        )
        and not (joins and any(x.shape != shape for x in last.operands))
    )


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

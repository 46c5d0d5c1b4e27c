"""Moves work out of loops, and weights out of every region."""

from __future__ import annotations

from ..analysis.constants import feeds_weights, is_known
from ..ir import control, irregular
from ..ir import primitives as p
from ..ir.graph import Block, Function, Node
from ..ir.op import TensorOp
from ..ir.term import free_symbols
from ..ir.uses import symbols_read


def _may_fail(node: Node) -> bool:
    divides = node.attrs.get("fn") in ("div", "rem") and node.result.dtype.is_integer
    return divides or node.op in (p.gather, irregular.scatter)


def _take_invariants(loop: Node) -> list[Node]:
    """Removes from the body what is safe to compute once, even if the loop never runs."""
    (body,) = loop.regions
    varying_values, varying_sizes = set(body.params), set(free_symbols(loop.defines))
    invariant, checked = [], False
    for node in body.nodes:
        checked |= node.op is control.CHECK
        # A repeat costs nothing where it is used, and memory anywhere else.
        movable = isinstance(node.op, TensorOp) and node.op not in (p.broadcast, p.iota)
        if movable and not _may_fail(node) and varying_values.isdisjoint(node.operands):
            symbols = symbols_read(node) | free_symbols(tuple(x.shape for x in node.operands))
            if not (symbols and checked) and varying_sizes.isdisjoint(symbols):
                invariant.append(node)
                continue
        varying_values.update(node.results)
        varying_sizes |= free_symbols(node.defines)
    _remove(body, invariant)
    return invariant


def _remove(block: Block, nodes: list[Node]) -> None:
    gone = set(nodes)
    block.nodes[:] = [node for node in block.nodes if node not in gone]


def hoist_invariants(function: Function) -> None:
    for block in reversed(list(function.body.blocks())):
        nodes = []
        for node in block.nodes:
            nodes += [*_take_invariants(node), node] if node.op is control.LOOP else [node]
        block.nodes[:] = nodes


def hoist_weights(function: Function) -> None:
    """Puts unfolded weights first in the function, where branches can share them."""
    weights: dict[Node, None] = {}
    for block in function.body.blocks():
        own = []
        for node in block.nodes:
            ready = all(x.data is not None or x.producer in weights for x in node.operands)
            safe = ready and isinstance(node.op, TensorOp) and not _may_fail(node)
            if safe and is_known(node.result) and feeds_weights(node.result):
                weights[node] = None
                own.append(node)
        _remove(block, own)
    function.body.nodes[:0] = weights

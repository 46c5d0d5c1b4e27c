"""Computes equal values once, and makes each check once."""

from __future__ import annotations

from collections.abc import Hashable

from ..analysis.constants import identity_of
from ..ir import control
from ..ir.graph import Block, Function, Node, Value
from ..ir.op import TensorOp


def attrs_key(node: Node) -> Hashable:
    return frozenset(item for item in node.attrs.items() if item[1] is not None)


def merge_common_values(function: Function) -> bool:
    """Whether any node was removed. Equal constants become one value too."""
    constants: dict[Hashable, Value] = {}
    earlier: dict[Hashable, Node] = {}  # The nodes in scope.

    def share_constants(user: Node | Block) -> None:
        operands = tuple(
            x if x.data is None else constants.setdefault(identity_of(x), x) for x in user.operands
        )
        if operands != user.operands:
            user.use(operands)

    def visit(block: Block) -> bool:
        kept, changed, outer = [], False, len(earlier)
        for node in block.nodes:
            share_constants(node)
            key: Hashable = node
            if isinstance(node.op, TensorOp):
                key = (node.op, node.operands, attrs_key(node))
            elif node.op is control.CHECK:
                key = (node.op, node.attrs["condition"])
            first = earlier.setdefault(key, node)
            if first is node:
                kept.append(node)
                for region in node.regions:
                    changed |= visit(region)
                continue
            for duplicate, original in zip(node.results, first.results):
                duplicate.replace_with(original)
            node.unlink()
            changed = True
        block.nodes[:] = kept
        share_constants(block)
        while len(earlier) > outer:
            earlier.popitem()
        return changed

    return visit(function.body)

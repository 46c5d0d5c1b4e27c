"""Removes values, sizes and results of control flow that nothing uses."""

from __future__ import annotations

from ..ir import control
from ..ir.graph import Block, Function, Node
from ..ir.sizes import Symbol
from ..ir.term import free_symbols
from ..ir.uses import constant_symbols, symbols_read


def remove_dead_values(function: Function) -> bool:
    """Whether anything was removed."""
    before = _size(function)
    _sweep(function.body, set())
    return _size(function) < before


def _size(function: Function) -> int:
    return sum(len(block.nodes) + len(block.results) for block in function.body.blocks())


def _has_effect(node: Node) -> bool:
    if node.op is control.BIND_DIM:
        return False  # Its check protects only those who use the size.
    inside = (inner for region in node.regions for inner in region.nodes)
    return not node.op.pure or any(map(_has_effect, inside))


def _sweep(block: Block, needed: set[Symbol]) -> None:
    needed |= constant_symbols(block)
    kept = []
    for node in reversed(block.nodes):
        used = any(x.users for x in node.results)
        if not (used or needed & free_symbols(node.defines) or _has_effect(node)):
            node.unlink()
            continue
        if node.op in (control.IF, control.LOOP):
            _drop_unused_results(node, needed)
        needed |= symbols_read(node)
        for region in node.regions:
            _sweep(region, needed)
        kept.append(node)
    block.nodes[:] = reversed(kept)


def _drop_unused_results(node: Node, needed: set[Symbol]) -> None:
    """A loop keeps what it carries, which its own body may need."""
    defined = free_symbols(node.defines)
    keep = [
        position < len(node.operands) or bool(x.users or free_symbols(x.shape) & defined & needed)
        for position, x in enumerate(node.results)
    ]
    if all(keep):
        return
    node.results = tuple(x for x, kept in zip(node.results, keep) if kept)
    for region in node.regions:
        region.use([x for x, kept in zip(region.results, keep) if kept])
    loop_sizes = (node.attrs.get("counter"), node.attrs.get("count"))
    remaining = free_symbols((loop_sizes, *(x.shape for x in node.results)))
    defines = tuple(symbol for symbol in node.defines if symbol.free <= remaining)
    node.attrs = {**node.attrs, "defines": defines}

"""Marks the products whose weights have left every cache by the time that they are read again."""

from __future__ import annotations

from collections.abc import Iterator

from ..analysis.constants import WEIGHTED
from ..ir.control import FUSED, LOOP
from ..ir.graph import Block, Function, Node

_CACHED_BYTES = 16 << 20


def mark_streams(function: Function) -> None:
    """A product is next run after all the others of its loop, or else of the model."""
    nodes = (node for block in function.body.blocks() for node in block.nodes)
    for body in (function.body, *(node.regions[0] for node in nodes if node.op is LOOP)):
        products = list(_products(body))
        weights = {x: x.data.nbytes for n in products for x in n.operands if x.data is not None}
        for node in products if sum(weights.values()) > _CACHED_BYTES else ():
            node.attrs = {**node.attrs, "streams": True}


def _products(block: Block) -> Iterator[Node]:
    """Without those of inner loops."""
    for node in block.nodes:
        if node.op is FUSED:
            if any(step.op in WEIGHTED for step in node.regions[0].nodes):
                yield node
        elif node.op is not LOOP:
            for region in node.regions:
                yield from _products(region)

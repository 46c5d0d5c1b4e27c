"""Ties: results that start as one of their operands, and so may take over its memory.

An op only offers a tie. The memory plan makes it where nothing needs the operand afterwards.
"""

from __future__ import annotations

from typing import NamedTuple

from .control import SPLICE
from .graph import Node, Value
from .irregular import scatter
from .kinds import viewed
from .primitives import write_rows


class Tie(NamedTuple):
    result: Value
    operand: Value
    grows: bool = False  # Whether it also holds for a result of another size.


def offered_ties(node: Node) -> list[Tie]:
    """None if the node would read, through another operand, what it has overwritten."""
    if node.op in (scatter, write_rows):
        tie, others = Tie(node.result, node.operands[0]), node.operands[1:]
    elif node.op is SPLICE and node.attrs["ranges"][0][0] == 0:
        # The last span is moved first, so it may come from the same memory.
        tie, others = Tie(node.result, node.operands[0], grows=True), node.operands[1:-1]
    else:
        return []
    memory = viewed(tie.operand)
    return [tie] if memory.data is None and memory not in map(viewed, others) else []

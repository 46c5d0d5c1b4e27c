"""Which values and symbols a node reads."""

from __future__ import annotations

from collections.abc import Iterator

from .control import IF, LOOP
from .graph import Block, Node, Value
from .sizes import Symbol
from .term import free_symbols


def uses(node: Node) -> Iterator[Value]:
    """The operands of a node, and of everything in its branches or body."""
    yield from node.operands
    if node.op in (IF, LOOP):
        for region in node.regions:
            yield from region.results
            for inner in region.nodes:
                yield from uses(inner)


def constant_symbols(user: Node | Block) -> frozenset[Symbol]:
    """The symbols among the elements of constant operands."""
    return free_symbols(tuple(x.held_sizes for x in user.operands))


def symbols_read(node: Node) -> frozenset[Symbol]:
    """Those in its attributes, constants and result types, including any that it defines."""
    own = (*node.attrs.values(), *(x.shape for x in node.results))
    return free_symbols(own) | constant_symbols(node)

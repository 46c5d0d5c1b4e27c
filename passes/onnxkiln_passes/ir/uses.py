"""Which symbols a node reads."""

from __future__ import annotations

from .graph import Block, Node
from .sizes import Symbol
from .term import free_symbols


def constant_symbols(user: Node | Block) -> frozenset[Symbol]:
    """The symbols among the elements of constant operands."""
    return free_symbols(tuple(x.held_sizes for x in user.operands))


def symbols_read(node: Node) -> frozenset[Symbol]:
    """Those in its attributes, constants and result types, including any that it defines."""
    own = (*node.attrs.values(), *(x.shape for x in node.results))
    return free_symbols(own) | constant_symbols(node)

"""Checks that a program is well formed: scopes, use-def links and types."""

from __future__ import annotations

from collections.abc import Container, Sequence

from . import control, sizes
from .errors import IRError, require
from .graph import Block, Function, Node, Value
from .op import TensorOp, is_literal
from .sizes import Symbol
from .term import free_symbols
from .uses import constant_symbols, symbols_read

_ATTRIBUTES = {
    control.CHECK: {"condition", "message", "values"},
    control.BIND_DIM: {"defines"},
    control.IF: {"condition", "defines"},
    control.LOOP: {"trips", "proceed", "counter", "count", "defines"},
    control.SPLICE: {"ranges"},
    control.HOST: {"name", "config", "defines"},
}
_REGIONS = {control.IF: 2, control.LOOP: 1, control.FUSED: 1}


def verify(function: Function) -> None:
    """Raises `IRError` at the first fault."""
    shapes = tuple(x.shape for x in function.body.params)
    plain = all(isinstance(n, int) or sizes.as_symbol(n) for shape in shapes for n in shape)
    require(plain, "a parameter's size is an integer or a symbol")
    users: set[object] = {
        user for block in function.body.blocks() for user in (block, *block.nodes)
    }
    _Scope(users, set(), set(free_symbols(shapes))).block(function.body)


def _fit(values: Sequence[Value], wanted: Sequence[Value], free: Container[object] = ()) -> bool:
    """Whether the types agree, where a size among `free` stands for any."""
    return len(values) == len(wanted) and all(
        x.dtype is y.dtype
        and x.rank == y.rank
        and all(a == b or b in free for a, b in zip(x.shape, y.shape))
        for x, y in zip(values, wanted)
    )


class _Scope:
    def __init__(self, users: set[object], values: set[Value], symbols: set[Symbol]) -> None:
        self.users, self.values, self.symbols = users, values, symbols

    def read(self, user: Node | Block, symbols: frozenset[Symbol]) -> None:
        for x in user.operands:
            require(x.data is not None or x in self.values, "an operand is not defined here")
            require(user in x.users, "an operand does not list its user")
            require(x.data is None or x.data.shape == x.shape, "a constant is not of its shape")
        if missing := symbols - self.symbols:
            raise IRError(f"{min(map(str, missing))} is not defined here")

    def define(self, values: Sequence[Value]) -> None:
        for x in values:
            require(x not in self.values, "a value is defined twice")
            listed = all(user in self.users and x in user.operands for user in x.users)
            require(listed, "a value lists a user that is not in the program")
            self.values.add(x)

    def block(self, block: Block, proceed: sizes.Size = 1) -> None:
        self.define(block.params)
        for node in block.nodes:
            try:
                self.node(node)
            except IRError as error:
                raise IRError(f"{node.attrs.get('fn', node.op)}: {error}") from error
        self.read(block, constant_symbols(block) | free_symbols(proceed))
        self.values.difference_update(block.params, *(node.results for node in block.nodes))
        self.symbols -= free_symbols(tuple(node.defines for node in block.nodes))

    def node(self, node: Node) -> None:
        require(_ATTRIBUTES.get(node.op, set()) <= set(node.attrs), "an attribute is missing")
        require(len(node.regions) == _REGIONS.get(node.op, 0), "the regions are miscounted")
        require(all(x.producer is node for x in node.results), "a result has another producer")
        require(all(map(sizes.as_symbol, node.defines)), "only symbols can be defined")
        defined, proceed = free_symbols(node.defines), node.attrs.get("proceed", 1)
        require(self.symbols.isdisjoint(defined), "a symbol is defined twice")
        self.read(node, symbols_read(node) - defined - free_symbols(proceed))
        _check_types(node)
        if node.op is control.LOOP:
            self.symbols |= defined
        for region in node.regions:
            closed = node.op is control.FUSED
            (_Scope(self.users, set(), self.symbols) if closed else self).block(region, proceed)
        self.symbols |= defined
        self.define(node.results)


def _check_types(node: Node) -> None:
    match node.op:
        case TensorOp() as op:
            expected = op.result_type(node.operands, node.attrs)
            found = [x.type for x in node.results]
            require(found == [expected], f"the result is {expected}, not {found}")
        case control.BIND_DIM:
            fits = [x.count for x in node.operands] == [1] and len(node.defines) == 1
            require(fits and not node.operands[0].dtype.is_float, "a size is one integer")
        case control.SPLICE:
            fits = len(node.results) == 1 and 0 < len(node.operands) == len(node.attrs["ranges"])
            require(fits, "a splice has one result, and a range for each operand")
            require(all(x.dtype is node.result.dtype for x in node.operands), "the types differ")
        case control.IF:
            fits = all(_fit(b.results, node.results, node.defines) for b in node.regions)
            require(fits, "a branch's results do not fit")
        case control.LOOP:
            (body,), count = node.regions, len(node.operands)
            carried = (node.operands, body.results[:count], node.results[:count])
            require(all(_fit(xs, body.params, node.defines) for xs in carried), "a carried type")
            stacks = [(x.dtype, x.rank + 1) for x in body.results[count:]]
            require(stacks == [(x.dtype, x.rank) for x in node.results[count:]], "a stacked type")
        case control.FUSED:
            (body,) = node.regions
            fits = _fit(node.operands, body.params) and _fit(body.results, node.results)
            require(fits, "the region does not fit")
            inner = (x for step in body.nodes for x in step.operands if x.data is not None)
            require(all(map(is_literal, inner)), "the region reads a constant from outside")

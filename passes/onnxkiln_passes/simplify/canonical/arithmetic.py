"""Identities of elementwise ops. Each holds for NaN, infinities and both zeros."""

from __future__ import annotations

import math

import numpy as np

from ...ir import ops
from ...ir import primitives as p
from ...ir.dtypes import BF16, BOOL, F32, F64, Array, DType
from ...ir.graph import Node, Type, Value
from ...patterns import is_number, made_by, number, remake, repeated
from ...rewrite import node_rule, rule
from .movement import repeats_only_ones

# Constants up to this size, such as the ones that a group norm scales by, are tested for repeats.
_TESTED_ELEMENTS = 64
_TESTED_INTEGERS = 1 << 18  # Quantisers write a zero point for each channel, even if all are zero.


def _is_uniform(data: Array) -> bool:
    if data.size == 1 or not any(data.strides):
        return data.size > 0
    most = _TESTED_INTEGERS if data.dtype.kind in "iu" else _TESTED_ELEMENTS
    small = data.dtype != object and 0 < data.size <= most
    return small and data.tobytes() == data.flat[:1].tobytes() * data.size


def unrepeated(x: Value) -> Value:
    """A smaller value that broadcasts to `x`, or else `x`."""
    if x.data is not None and x.rank and _is_uniform(x.data):
        return Value(Type(x.dtype, ()), data=x.data.flat[:1].reshape(()))
    match x.producer:
        case Node(p.broadcast, [source]) if repeats_only_ones(source, x.shape):
            return source
    return x


@node_rule(p.elementwise)
def broadcast_last(node: Node) -> Value | None:
    """Operands broadcast by themselves. If none has the result's shape, the result is repeated."""
    operands = tuple(map(unrepeated, node.operands))
    if operands == node.operands:
        return None
    return repeated(remake(node, *operands), node.result.shape)


@node_rule("add", "mul", "and", "or", "xor", "equal", "max", "min")
def constant_last(node: Node) -> Value | None:
    a, b = node.operands
    return remake(node, b, a) if a.data is not None and b.data is None else None


@rule("sub")
def subtract_constant_by_adding(x: Value, amount: Value) -> Value | None:
    fits = amount.data is not None and x.data is None and x.dtype.is_float
    return p.elementwise(x, -amount, fn="add") if fits else None


@node_rule("add", "sub", "mul", "div", "and", "or", "xor", "max", "min")
def drop_neutral_operand(node: Node) -> Value | None:
    x, other = node.operands
    lowest, highest = x.dtype.limits
    ones = -1 if x.dtype.kind == "int" else highest
    neutral = {"add": -0.0, "mul": 1, "div": 1, "and": ones, "max": lowest, "min": highest}
    fits = is_number(other, neutral.get(node.attrs["fn"], 0.0))
    return repeated(x, node.result.shape) if fits else None


@rule("div")
def divide_by_power_of_two(x: Value, divisor: Value) -> Value | None:
    found = number(divisor) if x.dtype.is_float and divisor.rank == 0 else None
    if found is None or abs(math.frexp(found)[0]) != 0.5 or not 2**-100 < abs(found) < 2**100:
        return None
    return x * (1 / found)


@rule("pow")
def expand_small_power(x: Value, exponent: Value) -> Value | None:
    match number(exponent) if exponent.rank == 0 else None:
        case 1:
            return x
        case 2:
            return x * x
        case 3:
            return x * x * x
        case 4:
            return (square := x * x) * square
        case -1:
            return 1 / x
    return None


@node_rule("neg", "not")
def cancel_double_negation(node: Node) -> Value | None:
    inner = made_by(node.operands[0], node.attrs["fn"])
    return inner.operands[0] if inner else None


@node_rule("select")
def simplify_select(node: Node) -> Value | None:
    condition, a, b = node.operands
    if a is b or number(condition) is not None:
        return repeated(a if number(condition) else b, node.result.shape)
    if negation := made_by(condition, "not"):
        return remake(node, negation.operands[0], b, a)
    return None


@node_rule("less_equal")
def positions_are_not_negative(node: Node) -> Value | None:
    """The mask that lets every query see every key, as transformers exports it."""
    bound, x = node.operands
    while view := made_by(x, p.reshape, p.relabel, p.broadcast):
        (x,) = view.operands
    always = made_by(x, p.iota) and number(bound) == 0
    return ops.full(node.result.shape, True, BOOL) if always else None


def _holds_every(wide: DType, narrow: DType) -> bool:
    if narrow is BOOL or BF16 in (wide, narrow):
        return narrow is BOOL or wide in (F32, F64)
    if narrow.is_integer and wide.is_float:
        return narrow.itemsize < wide.itemsize
    return bool(np.can_cast(narrow.storage, wide.storage))


@node_rule("cast")
def merge_casts(node: Node) -> Value | None:
    (x,), to = node.operands, node.result.dtype
    if x.dtype is to:
        return x
    match x.producer:
        case Node(p.elementwise, [source], {"fn": "demote"}) if to.kind == "float":
            return source.astype(to)
        case Node(p.elementwise, [source], {"fn": "cast"}) if _holds_every(x.dtype, source.dtype):
            return source.astype(to)
    return None


@node_rule("bitcast")
def merge_bitcasts(node: Node) -> Value | None:
    inner = made_by(node.operands[0], "bitcast")
    return inner.operands[0].bitcast(node.result.dtype) if inner else None


RULES = (
    broadcast_last,
    constant_last,
    subtract_constant_by_adding,
    drop_neutral_operand,
    divide_by_power_of_two,
    expand_small_power,
    cancel_double_negation,
    simplify_select,
    positions_are_not_negative,
    merge_casts,
    merge_bitcasts,
)

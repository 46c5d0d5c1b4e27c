"""Questions that rules ask about values, and small builders that they share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .ir import primitives as p
from .ir.dtypes import BF16
from .ir.graph import Node, Value
from .ir.op import TensorOp, is_literal
from .ir.sizes import Size
from .rewrite import Kind


def made_by(x: Value, *kinds: Kind) -> Node | None:
    """The producer of `x`, if it is of one of these kinds."""
    node = x.producer
    return node if node and (node.op in kinds or node.attrs.get("fn") in kinds) else None


def private(x: Value, *kinds: Kind) -> Node | None:
    """As `made_by`, but only if `x` has one user, so that rewriting that user removes it."""
    return made_by(x, *kinds) if len(x.users) == 1 else None


def only_user(x: Value, *kinds: Kind) -> Node | None:
    user = next(iter(x.users)) if len(x.users) == 1 else None
    return (
        made_by(user.result, *kinds)
        if isinstance(user, Node) and isinstance(user.op, TensorOp)
        else None
    )


def number(x: Value) -> float | None:
    """The one number that fills a constant."""
    data = x.data
    if data is None or not data.size or data.dtype == object or x.dtype.kind == "opaque":
        return None
    return data.flat[0].item() if is_literal(x) and x.dtype is not BF16 else None


def is_number(x: Value, expected: float) -> bool:
    """Tells 0.0 from -0.0."""
    found = number(x)
    if found is None or found != expected:
        return False
    return not x.dtype.is_float or math.copysign(1, found) == math.copysign(1, expected)


def scaling(node: Node | None) -> tuple[Value, float] | None:
    """The operand and the factor, if `node` multiplies or divides by a finite non-zero float."""
    match node:
        case Node(p.elementwise, [x, constant], {"fn": "mul" | "div" as fn}):
            factor = number(constant)
            if factor and math.isfinite(factor) and x.dtype.is_float and x.type == node.result.type:
                return x, factor if fn == "mul" else 1 / factor
    return None


def remake(node: Node, *operands: Value, **attrs: Any) -> Value:
    """The op of `node` on other operands, with some attributes changed."""
    assert isinstance(node.op, TensorOp)
    return node.op(*operands, **{**node.attrs, **attrs})


# Unlike their namesakes in `ops`, these emit no check: the program has already made it.


def reshaped(x: Value, shape: Sequence[Size]) -> Value:
    return x if x.shape == tuple(shape) else p.reshape(x, shape=tuple(shape))


def repeated(x: Value, shape: Sequence[Size]) -> Value:
    return x if x.shape == tuple(shape) else p.broadcast(x, shape=tuple(shape))


def transposed(x: Value, perm: Sequence[int]) -> Value:
    return x if list(perm) == sorted(perm) else p.transpose(x, perm=tuple(perm))


def with_rank(x: Value, rank: int) -> Value:
    """`x` with leading axes of size one."""
    return reshaped(x, (1,) * (rank - x.rank) + x.shape)


def is_scalar(x: Value) -> bool:
    return all(size == 1 for size in x.shape)


def moves_only_ones(shape: Sequence[Size], perm: Sequence[int]) -> bool:
    moved = [axis for axis in perm if shape[axis] != 1]
    return moved == sorted(moved)

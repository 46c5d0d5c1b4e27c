"""atan2, which ONNX lacks. PyTorch's exporters spell it with a quotient and two comparisons.

That spelling gives NaN at the origin, and -pi where PyTorch gives +pi, so it is replaced at every
optimisation level. The rule therefore matches the front end's IR, and not the canonical one.
"""

from __future__ import annotations

import math

from ..ir import primitives as p
from ..ir.graph import Node, Value
from ..patterns import made_by, number, repeated
from ..rewrite import node_rule

_HALF_PRECISION = 1e-3


def _source(x: Value) -> Value:
    """`x` before it was broadcast, or widened from half precision."""
    while node := made_by(x, p.relabel, p.broadcast, "cast"):
        if node.op is p.elementwise and node.operands[0].dtype.kind != "half":
            break
        (x,) = node.operands
    return x


def _operands(x: Value, name: str) -> list[Value]:
    node = made_by(_source(x), name)
    return list(map(_source, node.operands)) if node else []


def _is_half_turn(x: Value, name: str, angle: Value) -> bool:
    match _operands(x, name):
        case [first, amount] if first is angle:
            return math.isclose(number(amount) or 0, math.pi, rel_tol=_HALF_PRECISION)
    return False


@node_rule("select")
def atan2(node: Node) -> Value | None:
    """`where(x < 0, where(y > 0, angle + pi, angle - pi), angle)`, with `angle = atan(y / x)`."""
    left, turned, angle = map(_source, node.operands)
    slope = _operands(angle, "atan")
    quotient = made_by(slope[0], "div") if slope else None
    if not quotient or not (choice := _operands(turned, "select")):
        return None
    (y, x), (upper, more, less) = map(_source, quotient.operands), choice
    if not (_is_half_turn(more, "add", angle) and _is_half_turn(less, "sub", angle)):
        return None
    match _operands(left, "less"), _operands(upper, "less"):
        case [across, zero], [other_zero, up] if across is x and up is y:
            if number(zero) == number(other_zero) == 0:
                return repeated(p.elementwise(*quotient.operands, fn="atan2"), node.result.shape)
    return None

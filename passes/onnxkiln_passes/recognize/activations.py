"""GELU, with erf or with tanh, however its products are grouped."""

from __future__ import annotations

import math

import numpy as np
from numpy.polynomial import polynomial

from ..ir import composites
from ..ir.dtypes import F32, Array
from ..ir.graph import Node, Value
from ..patterns import is_number, made_by, number, private, scaling
from ..rewrite import node_rule

_TANH_SCALE = math.sqrt(2 / math.pi)
_ARGUMENTS = {"erf": [0, math.sqrt(0.5)], "tanh": [0, _TANH_SCALE, 0, 0.044715 * _TANH_SCALE]}
_DEEPEST = 6


def _factors(node: Node, depth: int = 2) -> tuple[list[Value], float]:
    """The tensors and the number whose product `node` is."""
    scaled = scaling(node)
    operands, coefficient = ([scaled[0]], scaled[1]) if scaled else (list(node.operands), 1.0)
    found: list[Value] = []
    for x in operands:
        if depth and (inner := private(x, "mul")):
            more, factor = _factors(inner, depth - 1)
            found, coefficient = found + more, coefficient * factor
        else:
            found.append(x)
    return found, coefficient


def _polynomial(y: Value, x: Value, inside: set[Node], depth: int = 0) -> Array | None:
    """The coefficients of `y` as a polynomial in `x`. Adds the nodes between them to `inside`."""
    if y is x:
        return np.array([0.0, 1.0])
    if (constant := number(y)) is not None:
        return np.array([constant])
    if depth == _DEEPEST or not (node := made_by(y, "add", "mul", "div")):
        return None
    inside.add(node)
    a, b = (_polynomial(operand, x, inside, depth + 1) for operand in node.operands)
    if a is None or b is None or not np.isfinite([*a, *b]).all():
        return None
    if node.attrs["fn"] == "div":
        return a / b[0] if len(b) == 1 and b[0] else None
    return np.asarray(
        (polynomial.polyadd if node.attrs["fn"] == "add" else polynomial.polymul)(a, b)
    )


def _gelu(x: Value, gate: Value) -> Value | None:
    addition = private(gate, "add")
    if not addition or not is_number(addition.operands[1], 1) or gate.type != x.type:
        return None
    if not (curve := private(addition.operands[0], *_ARGUMENTS)):
        return None
    inside: set[Node] = set()
    found, expected = _polynomial(curve.operands[0], x, inside), _ARGUMENTS[curve.attrs["fn"]]
    if found is None or len(found) != len(expected):
        return None
    shared = any(user not in (*inside, curve) for node in inside for user in node.result.users)
    if shared or not np.allclose(found, expected, rtol=1e-6 if x.dtype is F32 else 1e-14, atol=0):
        return None
    return composites.gelu(x, approximate=curve.attrs["fn"] == "tanh")


@node_rule("mul")
def gelu(node: Node) -> Value | None:
    match _factors(node):
        case [a, b], 0.5:
            return _gelu(a, b) or _gelu(b, a)
    return None


RULES = (gelu,)

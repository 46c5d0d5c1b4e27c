"""RMS norm, layer norm and softmax."""

from __future__ import annotations

import math

from ..ir import composites, ops, sizes
from ..ir import primitives as p
from ..ir.graph import Node, Value
from ..ir.primitives import Axes
from ..patterns import is_number, made_by, number, private, scaling
from ..rewrite import rule


def _reduction(x: Value, combine: str) -> tuple[Value, Axes] | None:
    match private(x, p.reduce):
        case Node(_, [source], attrs) if attrs["combine"] == combine:
            return source, attrs["axes"]
    return None


def _is_size(x: Value, size: sizes.Size) -> bool:
    match made_by(x, "cast"):
        case Node(_, [Value(data=data)]) if data is not None and data.size == 1:
            return bool(data.flat[0] == size)
    return False


def _mean(x: Value) -> tuple[Value, Axes] | None:
    """The value and the axes, if `x` is a mean that has one user."""
    node = private(x, "mul", "div")
    if not node or not (found := _reduction(node.operands[0], "add")):
        return None
    count = sizes.product(p.take(found[0].shape, found[1]))
    if isinstance(count, int):
        scaled = scaling(node)
        return found if scaled and _is_close(scaled[1] * count, 1, x) else None
    counts = any(_is_size(node.operands[1], n) for n in (count, ops.mean_divisor(*found)))
    return found if node.attrs["fn"] == "div" and counts else None


def _is_close(a: float, b: float, like: Value) -> bool:
    return math.isclose(a, b, rel_tol=2e-7 if like.dtype.itemsize == 4 else 1e-15)


def _radicand(x: Value, power: float) -> Value | None:
    """`y`, if `x` is `y ** power` for a power of a half or minus a half."""
    match private(x, "sqrt", "pow", "div"):
        case Node(_, [y], {"fn": "sqrt"}) if power > 0:
            return y
        case Node(_, [y, exponent], {"fn": "pow"}) if is_number(exponent, power):
            return y
        case Node(_, [one, y], {"fn": "div"}) if power < 0 and is_number(one, 1):
            return _radicand(y, -power)
    return None


def _rms_norm(x: Value, radicand: Value | None) -> Value | None:
    if radicand is None or not (addition := private(radicand, "add")):
        return None
    variance, epsilon = addition.operands
    if (found := _mean(variance)) is None or (amount := number(epsilon)) is None:
        return None
    square = private(found[0], "mul")
    if not square or square.operands != (x, x) or radicand.shape != variance.shape:
        return None
    return composites.rms_norm(x, axes=found[1], epsilon=amount)


@rule("div")
def rms_norm_by_division(x: Value, root: Value) -> Value | None:
    return _rms_norm(x, _radicand(root, 0.5))


@rule("mul")
def rms_norm_by_reciprocal(a: Value, b: Value) -> Value | None:
    return _rms_norm(a, _radicand(b, -0.5)) or _rms_norm(b, _radicand(a, -0.5))


@rule(composites.rms_norm)
def layer_norm(centred: Value, *, axes: Axes, epsilon: float) -> Value | None:
    match private(centred, "sub"):
        case Node(_, [x, mean]) if _mean(mean) == (x, axes):
            return composites.layer_norm(x, axes=axes, epsilon=epsilon)
    return None


@rule("div")
def softmax(weights: Value, total: Value) -> Value | None:
    """Without the shift by the maximum it would overflow where softmax does not."""
    found, power = _reduction(total, "add"), made_by(weights, "exp")
    if not (found and power and found[0] is weights and len(weights.users) == 2):
        return None
    match private(power.operands[0], "sub"), found[1]:
        case Node(_, [x, largest]), [axis] if _reduction(largest, "max") == (x, (axis,)):
            return composites.softmax(x, axis=axis)
    return None


@rule("sub")
def log_softmax(shifted: Value, log_total: Value) -> Value | None:
    logarithm = private(log_total, "log")
    found = logarithm and _reduction(logarithm.operands[0], "add")
    if not (found and (power := private(found[0], "exp")) and power.operands[0] is shifted):
        return None
    match made_by(shifted, "sub"), found[1]:
        case Node(_, [x, largest]), [axis] if _reduction(largest, "max") == (x, (axis,)):
            return composites.log_softmax(x, axis=axis)
    return None


RULES = (rms_norm_by_division, rms_norm_by_reciprocal, layer_norm, softmax, log_softmax)

"""Operators that work element by element."""

from __future__ import annotations

import math
from functools import partial, reduce

from onnxkiln_passes.ir import composites, ops
from onnxkiln_passes.ir.dtypes import F32, F64, I64, U32, U64
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value

from ...registry import converts
from .cast import cast

_UNARY = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor Log Log1p Neg Not "
_UNARY += "Round Sigmoid Sin Sinh Sqrt Tan Tanh"
_BINARY = {name: name.lower() for name in ("Add", "And", "Div", "Less", "Mul", "Or", "Sub", "Xor")}
_BINARY |= {f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor")}
_BINARY["LessOrEqual"] = "less_equal"


def _unary(name: str, x: Value) -> Value:
    return ops.apply(name, x)


def _binary(name: str, a: Value, b: Value) -> Value:
    return ops.apply(name, a, b)


def _variadic(name: str, first: Value, *others: Value) -> Value:
    return reduce(partial(ops.apply, name), others, first)


for _op_type in _UNARY.split():
    converts(_op_type)(partial(_unary, _op_type.lower()))
for _op_type, _name in _BINARY.items():
    converts(_op_type)(partial(_binary, _name))
for _op_type, _name in {"Max": "max", "Min": "min", "Sum": "add"}.items():
    converts(_op_type)(partial(_variadic, _name))
converts("BitwiseNot")(partial(_unary, "not"))


def as_float(x: Value) -> Value:
    """`x` in a type that arithmetic with fractions can be done in."""
    return x.astype(F64) if x.dtype.is_integer else ops.widen(x)


def like(result: Value, x: Value) -> Value:
    """Undoes `as_float(x)`."""
    return ops.demote(result, x.dtype).astype(x.dtype)


def floor_mod(a: Value, b: Value | float) -> Value:
    """The remainder with the sign of `b`, which is positive."""
    rest = ops.apply("rem", a, b)
    return ops.where(rest < 0, rest + b, rest)


@converts("Greater")
def greater(a: Value, b: Value) -> Value:
    return a > b


@converts("GreaterOrEqual")
def greater_or_equal(a: Value, b: Value) -> Value:
    return a >= b


@converts("Equal")
def equal(a: Value, b: Value) -> Value:
    return ops.equal(a, b)


@converts("Where")
def where(condition: Value, a: Value, b: Value) -> Value:
    return ops.where(condition, a, b)


@converts("Mean")
def mean(first: Value, *others: Value) -> Value:
    return _variadic("add", first, *others) / (1 + len(others))


@converts("Reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@converts("Erf")
def erf(x: Value) -> Value:
    return like(ops.apply("erf", as_float(x)), x)


def _whole_power(x: Value, exponent: Value) -> Value:
    """By squaring. Only 0, 1 and -1 have a 64th power that fits, or a whole negative power."""
    beyond = (exponent < 0) | (exponent > 63)
    exponent = ops.where(beyond, 2 + (exponent & 1), exponent)
    result, square = ops.where(beyond & (abs(x) > 1), ops.constant(0, x.dtype), 1), x
    for shift in range(6):
        result = ops.where(ops.equal(exponent & 1 << shift, 0), result, result * square)
        needed = ops.where(exponent < 2 << shift, 1, square)  # On WebGPU an overflow fails the run.
        square = needed * needed
    return result


@converts("Pow")
def power(x: Value, exponent: Value) -> Value:
    if x.dtype.is_integer and exponent.dtype.is_integer:
        return _whole_power(x, exponent.astype(I64))
    base = as_float(x)
    result = like(ops.apply("pow", base, exponent.astype(base.dtype)), x)
    if not x.dtype.is_integer:
        return result
    whole = exponent.astype(I64)
    return ops.where(
        ops.equal(whole.astype(F64), exponent.astype(F64)), _whole_power(x, whole), result
    )


@converts("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    rest = ops.apply("rem", a, b)
    if fmod or a.dtype.kind == "uint":
        return rest
    opposed = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    result = ops.where(opposed, rest + b, rest)
    if not a.dtype.is_float:
        return result
    wide = ops.widen(b)
    bits = U32 if wide.dtype is F32 else U64
    signed_zero = (wide.bitcast(bits) & 1 << 8 * bits.itemsize - 1).bitcast(wide.dtype)
    return ops.where(ops.equal(result, 0), like(signed_zero, a), result)


@converts("BitShift")
def bit_shift(x: Value, amount: Value, *, direction: str) -> Value:
    require(direction in ("LEFT", "RIGHT"), f"{direction!r} is not a direction")
    return x << amount if direction == "LEFT" else x >> amount


@converts("Sign")
def sign(x: Value) -> Value:
    return ops.where(x > 0, 1, x if x.dtype.kind == "uint" else ops.where(x < 0, -1, x))


def _decoded(x: Value) -> Value:
    return cast(x, F32) if x.dtype.kind == "opaque" else x


@converts("IsNaN")
def is_nan(x: Value) -> Value:
    return ops.apply("isnan", _decoded(x))


@converts("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = _decoded(x)
    negative, positive = ops.equal(x, -math.inf), ops.equal(x, math.inf)
    return (negative & bool(detect_negative)) | (positive & bool(detect_positive))


_LARGEST_FLOAT = 3.4028234663852886e38


@converts("Clip")
def clip_6(x: Value, *, min: float = -_LARGEST_FLOAT, max: float = _LARGEST_FLOAT) -> Value:
    return ops.clamp(x, min, max)


@converts("Clip", since=11)
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else ops.maximum(x, ops.reshape(low, ()))
    return x if high is None else ops.minimum(x, ops.reshape(high, ()))


@converts("Relu")
def relu(x: Value) -> Value:
    return ops.maximum(x, 0)


@converts("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.where(x < 0, x * alpha, x)


@converts("PRelu")
def prelu(x: Value, slope: Value) -> Value:
    return ops.where(x < 0, x * slope, x)


@converts("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x > alpha, x, 0)


@converts("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x < 0, ops.apply("expm1", x) * alpha, x)


@converts("Selu")
def selu(
    x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Value:
    return elu(x, alpha=alpha) * gamma


@converts("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x < 0, ops.apply("expm1", x / alpha) * alpha, x)


@converts("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.clamp(x * alpha + beta, 0, 1)


@converts("HardSwish")
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)


@converts("Softplus")
def softplus(x: Value) -> Value:
    return ops.maximum(x, 0) + ops.apply("log1p", ops.exp(-abs(x)))


@converts("Softsign")
def softsign(x: Value) -> Value:
    return x / (abs(x) + 1)


@converts("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    wide = as_float(x)
    return like(ops.where(wide < -lambd, wide + bias, ops.where(wide > lambd, wide - bias, 0)), x)


@converts("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    require(approximate in ("none", "tanh"), f"{approximate!r} is not an approximation")
    return ops.widened(composites.gelu, x, approximate=approximate == "tanh")


@converts("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


@converts("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return ops.tanh(x * beta) * alpha

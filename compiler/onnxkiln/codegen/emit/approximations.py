"""float32 functions as arithmetic that vectorises, each within a few units in the last place.

Each stays in its function's range. Coefficients given as numbers are minimax fits of the relative
error.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from onnxkiln_passes.ir.dtypes import F32, F64, I32, U32, U64
from onnxkiln_passes.ir.expr import Expr, apply, const

from .intrinsics import Patched, multiply_add

_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375
_ROUNDER = 1.5 * 2**23 + 127  # Adding it leaves an integer, biased as an exponent, in the low bits.
_WIDE_ROUNDER = 1.5 * 2**52
_PI_HIGH, _PI_LOW = 3.1415926534682512, 1.2154201013012384e-10  # The first has 32 bits.
_SINE = (-0.166666595, 0.00833306572, -0.000198095618, 2.60568457e-6)
_EXPM1 = (0.499999934, 0.166665205, 0.0416683899, 0.00836873581, 0.00138145599)
_EXP2 = (1, 0.693146978, 0.240222421, 0.0555073375, 0.00967151297, 0.00132647274)
_EXP2_ODD, _EXP2_EVEN = 8.67784114, 25.0391134
_ERF_ABOVE = (1.12837914, 0.189720175, 0.0514987244, 0.00358118169, 0.000230382471)
_ERF_BELOW = (
    1,
    0.501467556,
    0.1128001780,
    0.0144267227,
    0.00105382606,
    2.31595656e-5,
    -1.1220992e-7,
)
_LOG2_TAIL = (
    *(-1, -1.15111077, -0.459147905, -0.0527046722, 0.00738783772),
    *(-3.94711107e-4, -7.81926392e-5, 1.68025932e-5, -9.88538737e-7),
)
_LOG2_SERIES = [2 / math.log(2) / k for k in range(1, 14, 2)]
_EXP2_SERIES = [math.log(2) ** k / math.factorial(k) for k in range(9)]
_TAIL_IS_ZERO = 11.21
_ERF_IS_ONE = 3.92


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, coefficient)
    return result


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return apply("min", apply("max", x, low), high)


def _split_exp(x: Expr) -> tuple[Expr, Expr]:
    """`n + 127` (in the low bits) and `f`, such that `exp(x) == 2**n * (1 + f)`."""
    biased = multiply_add(x, 1 / math.log(2), _ROUNDER)
    n = biased - _ROUNDER
    r = multiply_add(n, -_LN2_LOW, multiply_add(n, -_LN2_HIGH, x))
    return biased.bitcast(U32), multiply_add(r * r, _polynomial(r, _EXPM1), r)


def _power_of_two(biased: Expr) -> Expr:
    return (biased << 23).bitcast(F32)


def exp(x: Expr) -> Expr:
    biased, fraction = _split_exp(_clamp(x, -104, 89))
    # Two factors reach the subnormal and the largest results. Only the low nine bits count.
    doubled = biased + 127
    first = doubled >> 1
    scale = _power_of_two(first)
    return multiply_add(fraction, scale, scale) * _power_of_two(doubled - first)


def _split_binary(x: Expr, factor: float) -> tuple[Expr, Expr]:
    """`2**n` and `f`, such that `x * factor == n + f`. The error in `f` grows with `x`."""
    biased = multiply_add(x, factor, _ROUNDER)
    return _power_of_two(biased.bitcast(U32)), multiply_add(x, factor, _ROUNDER - biased)


def _exp2(x: Expr, factor: float = 1) -> Expr:
    scale, fraction = _split_binary(x, factor)
    return _polynomial(fraction, _EXP2) * scale


def exp_flushed(x: Expr) -> Expr:
    """For the weights of a softmax: `x` is not positive, and tiny results are zero."""
    return _exp2(apply("max", x, -88), 1 / math.log(2))


def sigmoid(x: Expr) -> Expr:
    """Within 16 units, and one more for each that `x` is below zero. Under 2e-37 it may be zero."""
    scale, f = _split_binary(_clamp(x, -88.7, 30), -1 / math.log(2))
    # 2**f is above / below, whose division joins the one that is needed anyway.
    even = multiply_add(f, f, _EXP2_EVEN)
    above, below = multiply_add(f, _EXP2_ODD, even), multiply_add(f, -_EXP2_ODD, even)
    return below / multiply_add(above, scale, below)


def tanh(x: Expr) -> Expr:
    biased, fraction = _split_exp(_clamp(x + x, -20, 20))
    scale = _power_of_two(biased)
    expm1 = multiply_add(fraction, scale, scale - 1)
    return expm1 / (expm1 + 2)


def erf(x: Expr) -> Expr:
    x = _clamp(x, -_ERF_IS_ONE, _ERF_IS_ONE)
    square = x * x
    return _clamp(x * _polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW), -1, 1)


def normal_cdf(x: Expr, exp2: Callable[[Expr], Expr] = _exp2) -> Expr:
    """From the logarithm of its tail, where `1 + erf` would lose every digit."""
    tail = exp2(_polynomial(apply("min", abs(x), _TAIL_IS_ZERO), _LOG2_TAIL))
    return apply("select", x.bitcast(I32) < 0, tail, 1 - tail)


def expm1(x: Expr) -> Expr:
    biased, fraction = _split_exp(_clamp(x, -20, 89))
    half = _power_of_two(biased - 1)  # Twice this may be too large for a float32.
    return multiply_add(fraction, half, half - 0.5) * 2


def _split_log(x: Expr) -> tuple[Expr, Expr]:
    """`n` and a small `f`, such that `x == 2**n * (1 + f)`. `n` holds the special cases."""
    subnormal = x < 2.0**-126
    root_half = const(math.sqrt(0.5), F32).bitcast(I32)
    bits = apply("select", subnormal, x * 2.0**23, x).bitcast(I32) - root_half
    n = (bits >> 23).astype(F32) - apply("select", subnormal, const(23, F32), 0)
    not_positive = apply("select", apply("equal", x, 0), const(-math.inf, F32), math.nan)
    n = apply("select", x > 0, apply("select", x < math.inf, n, x), not_positive)
    return n, ((bits & 0x7FFFFF) + root_half).bitcast(F32) - 1


def log(x: Expr) -> Expr:
    n, f = _split_log(x)
    s = f / (f + 2)
    # log(1 + f) is 2 * atanh(s), and 2 * s is f - s * f.
    series = (s * s) * _polynomial(s * s, (2 / 3, 2 / 5, 2 / 7, 2 / 9))
    small = multiply_add(_clamp(n, -150, 128), _LN2_LOW, multiply_add(s, series - f, f))
    return multiply_add(n, _LN2_HIGH, small)


def log1p(x: Expr) -> Expr:
    rounded = 1 + x
    lost = (x - (rounded - 1)) / rounded  # NaN where the logarithm is not finite.
    return log(rounded) + apply("select", apply("isnan", lost), 0, lost)


def _power(x: Expr, y: Expr) -> Expr:
    """In float64, so that a power that float32 holds, such as `10**2`, comes out exact."""
    n, f = (part.astype(F64) for part in _split_log(abs(x)))
    s = f / (f + 2)
    logarithm = multiply_add(s, _polynomial(s * s, _LOG2_SERIES), n)
    exponent = _clamp(y.astype(F64) * logarithm, -152, 129)
    biased = exponent + (_WIDE_ROUNDER + 1023)
    fraction = exponent - (biased - (_WIDE_ROUNDER + 1023))
    scale = (biased.bitcast(U64) << 52).bitcast(F64)
    size = (_polynomial(fraction, _EXP2_SERIES) * scale).astype(F32)

    def is_whole(number: Expr) -> Expr:
        return apply("equal", apply("floor", number), number)

    odd = apply("select", is_whole(y) & ~is_whole(y * 0.5), const(1 << 31, U32), 0)
    signed = (size.bitcast(U32) | (x.bitcast(U32) & odd)).bitcast(F32)
    real = apply("select", (x < 0) & (x > -math.inf) & ~is_whole(y), math.nan, signed)
    base = apply("select", apply("equal", abs(y), math.inf), abs(x), x)
    return apply("select", apply("equal", y, 0) | apply("equal", base, 1), 1, real)


def _wave(name: str, phase: float, x: Expr) -> Expr:
    """`sin(x + phase * pi)`. Whole half turns are taken away in float64, where that is exact."""
    wide = x.astype(F64)
    biased = multiply_add(wide, 1 / math.pi, phase) + _WIDE_ROUNDER
    n = biased - _WIDE_ROUNDER - phase
    left = multiply_add(n, -_PI_LOW, multiply_add(n, -_PI_HIGH, wide))
    r = (left.bitcast(U64) ^ (biased.bitcast(U64) << 63)).bitcast(F64).astype(F32)
    sine = _clamp(multiply_add(r * (r * r), _polynomial(r * r, _SINE), r), -1, 1)
    return Patched(name, F32, (abs(x) > 2.0**21, sine, x))


APPROXIMATIONS: dict[str, Callable[..., Expr]] = {
    **{f.__name__: f for f in (exp, expm1, sigmoid, tanh, erf, normal_cdf, log, log1p)},
    "pow": _power,
    "sin": partial(_wave, "sin", 0),
    "cos": partial(_wave, "cos", 0.5),
}

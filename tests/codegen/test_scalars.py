"""Compiled scalar functions, against float64 NumPy and Python's integers."""

import math
import operator
from functools import cache
from itertools import product

import ml_dtypes
import numpy as np
import pytest
from ir_programs import compiled

from onnxkiln_passes.ir import ops, sizes
from onnxkiln_passes.ir.dtypes import BF16, F16, F32, I8, I16, I32, I64, U8, U16, U32, U64
from onnxkiln_passes.ir.graph import Type
from onnxkiln_runtime import OnnxKilnError

N = sizes.symbol("n")
TINY, HUGE = np.finfo(np.float32).tiny, np.finfo(np.float32).max
SPECIALS = np.float32([0, 1e-45, TINY, 0.5, 1, 2, 3, 2**24, HUGE, np.inf, np.nan])
SPECIALS = np.concatenate([SPECIALS, -SPECIALS])

# Each function's reference, and its greatest error in units in the last place.
FUNCTIONS = {
    "exp": (np.exp, 2),
    "expm1": (np.expm1, 3),
    "log": (np.log, 2),
    "log1p": (np.log1p, 3),
    "sin": (np.sin, 3),
    "cos": (np.cos, 3),
    "tanh": (np.tanh, 4),
    "erf": (np.vectorize(math.erf), 8),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 16),  # Half of that is its fit's own error.
    "sqrt": (np.sqrt, 0.5),
    "round": (np.rint, 0),
    "floor": (np.floor, 0),
    "ceil": (np.ceil, 0),
}
# Without fused multiply-adds, each product is rounded too.
CPUS = [None, pytest.param("x86-64", marks=pytest.mark.long)]


@cache
def floats():
    """The whole range evenly by bits, where functions bend, and next to the zeros of the waves."""
    rng = np.random.default_rng(0)
    bits = np.arange(0, 2**32, 21467, np.int64).astype(np.uint32).view(np.float32)
    turns = np.pi / 2 * np.concatenate([np.arange(20_000), rng.integers(0, 2**21, 50_000)])
    bends = [rng.uniform(-reach, reach, 50_000) for reach in (1, 5, 110)]
    return np.concatenate([SPECIALS, bits[~np.isnan(bits)], turns, *bends], dtype=np.float32)


def ulps(actual, expected):
    """Infinite where one is NaN or infinite and the other is not."""
    rounded = expected.astype(np.float32)
    unit = np.spacing(np.minimum(abs(rounded), HUGE / 2)).astype(np.float64)
    agree = (actual == rounded) | (np.isnan(actual) & np.isnan(expected))
    return np.where(agree, 0, np.nan_to_num(abs(actual - expected) / unit, nan=np.inf))


def assert_within(limit, actual, expected, *operands):
    errors = ulps(actual, expected)
    worst = np.argmax(errors - limit)
    found = f"{actual[worst]} for {[x[worst] for x in operands]} is off by {errors[worst]:.2f}"
    assert np.all(errors <= limit), found


@cache
def unary(cpu):
    run = compiled(lambda x: [ops.apply(name, x) for name in FUNCTIONS], [Type(F32, (N,))], cpu=cpu)
    return lambda name, x: run(x)[list(FUNCTIONS).index(name)]


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("name", FUNCTIONS)
@np.errstate(all="ignore")
def test_float32_functions_are_accurate(name, cpu):
    reference, limit = FUNCTIONS[name]
    singly = np.concatenate([unary(cpu)(name, SPECIALS[k : k + 1]) for k in range(len(SPECIALS))])
    for actual, x in ((unary(cpu)(name, floats()), floats()), (singly, SPECIALS)):
        expected = reference(x.astype(np.float64))
        allowed = limit
        if name == "sigmoid":  # Its exponent is rounded, and results under 2e-37 may be zero.
            allowed = limit + np.fmax(-x, 0)
            actual = np.where((actual == 0) & (expected < 2e-37), np.float32(expected), actual)
        assert_within(allowed, actual, expected, x)


@pytest.mark.parametrize("cpu", CPUS)
@np.errstate(all="ignore")
def test_powers_are_accurate(cpu):
    run = compiled(lambda x, y: [ops.apply("pow", x, y)], [Type(F32, (N,))] * 2, cpu=cpu)
    rng, bases = np.random.default_rng(0), floats()
    spanning = rng.uniform(-155, 130, len(bases)) / np.log2(abs(bases))
    pairs = [np.array(list(product(SPECIALS, SPECIALS))).T, (abs(bases), spanning)]
    for x, y in [*pairs, (bases, np.rint(spanning)), (bases, rng.permutation(bases))]:
        x, y = np.ascontiguousarray([x, y], np.float32)
        (actual,), expected = run(x, y), np.power(x.astype(np.float64), y)
        assert_within(2, actual, expected, x, y)
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


def test_extremes_keep_nan():
    def build(x, y):
        pairs = [ops.apply(name, x, y) for name in ("max", "min")]
        return [
            *pairs,
            *(ops.reduce(x, name, [axis]) for name in ("max", "min") for axis in (0, 1)),
        ]

    run = compiled(build, [Type(F32, (N, N))] * 2)
    for size in (1, 3, 8, 21, 45, 300):
        x = np.random.default_rng(size).standard_normal((size, size), np.float32)
        x[np.arange(0, size, 2), np.arange(0, size, 2)[::-1]] = np.nan
        y = np.ascontiguousarray(x[::-1])
        reduced = [f(x, axis, keepdims=True) for f in (np.max, np.min) for axis in (0, 1)]
        for result, expected in zip(run(x, y), [np.maximum(x, y), np.minimum(x, y), *reduced]):
            np.testing.assert_array_equal(result, expected, strict=True)


@np.errstate(all="ignore")
def test_halves_round_to_even():
    def build(x):
        return [x.astype(F16), x.astype(BF16).bitcast(U16)]

    every = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    x = np.concatenate([SPECIALS, every, (every[1:] + every[:-1]) / -2, floats()])
    half, brain = compiled(build, [Type(F32, (N,))])(x)
    np.testing.assert_array_equal(half, x.astype(np.float16), strict=True)
    widened = (brain.astype(np.uint32) << 16).view(np.float32)
    np.testing.assert_array_equal(widened, x.astype(ml_dtypes.bfloat16).astype(np.float32))


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


INTEGER_FUNCTIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": quotient,
    "rem": lambda a, b: a - b * quotient(a, b),
    "max": max,
    "min": min,
    "less": operator.lt,
    "xor": operator.xor,
    "shift_left": lambda a, b: a << b if 0 <= b < 64 else 0,
    "shift_right": lambda a, b: a >> (b if 0 <= b < 64 else 64),
}
INTEGERS = [
    I8,
    I32,
    U64,
    *(pytest.param(t, marks=pytest.mark.long) for t in (I16, I64, U8, U16, U32)),
]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_and_never_trap(dtype):
    def build(a, b):
        return [-a, abs(a), *(ops.apply(name, a, b) for name in INTEGER_FUNCTIONS)]

    run, (low, high), bits = (
        compiled(build, [Type(dtype, (N,))] * 2),
        dtype.limits,
        8 * dtype.itemsize,
    )
    corners = [
        low,
        low + 1,
        -7,
        -1,
        0,
        1,
        2,
        7,
        bits - 1,
        bits,
        bits + 1,
        high // 2,
        high - 1,
        high,
    ]
    pairs = [(a, b) for a, b in product(corners, corners) if b and min(a, b) >= low]
    functions = [lambda a, _: -a, lambda a, _: abs(a), *INTEGER_FUNCTIONS.values()]
    for some in (pairs, *([pair] for pair in pairs)):
        results = run(*(np.array(column, dtype.storage) for column in zip(*some)))
        for function, result in zip(functions, results, strict=True):
            assert result.tolist() == [(function(*pair) - low) % 2**bits + low for pair in some]
    for count in (1, 100):
        with pytest.raises(OnnxKilnError, match="zero"):
            run(np.ones(count, dtype.storage), np.arange(count, dtype=dtype.storage)[::-1].copy())


@pytest.mark.parametrize("cpu", CPUS)
def test_the_normal_distribution_keeps_its_tail(cpu):
    run = compiled(lambda x: [ops.apply("normal_cdf", x)], [Type(F32, (N,))], cpu=cpu)
    x = floats()
    (actual,), expected = run(x), np.vectorize(math.erfc)(x.astype(np.float64) / -math.sqrt(2)) / 2
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-7)
    np.testing.assert_allclose(actual[x > -4.5], expected[x > -4.5], rtol=1e-4)
    assert (actual[x < -12] == 0).all() and (actual[x > 6] == 1).all()

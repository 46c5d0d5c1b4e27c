"""The default schedule agrees with the interpreter on seeded chains of ops, at odd sizes."""

import math
import random

import numpy as np
import pytest
from ir_programs import compiled, fenced, interpreted

from onnxkiln_passes.ir import composites, ops, sizes
from onnxkiln_passes.ir.dtypes import F32, F64, I32, I64, U8
from onnxkiln_passes.ir.graph import Type
from onnxkiln_passes.ir.primitives import put

N, M = sizes.symbol("n"), sizes.symbol("m")
LENGTHS = (1, 2, 3, 4, 5, 8, 12, 19, 32, 45, 70, 300)
RUNS = ((0, 5), (1, 1), (2, 7), (9, 8), (37, 3), (3, 67), (1, 700))
CHAINS = 4


def transpose(rng, x, axis):
    return ops.transpose(x, rng.sample(range(x.rank), x.rank))


def join(rng, x, axis):
    if axis == 0:
        return x
    joined = x.shape[axis - 1] * x.shape[axis]
    return ops.reshape(x, (*x.shape[: axis - 1], joined, *x.shape[axis + 1 :]))


def divide(rng, x, axis):
    factors = [k for k in (2, 3, 4, 5) if x.shape[axis] % k == 0]
    if not factors or x.rank > 4:
        return x
    pair = rng.sample([k := rng.choice(factors), x.shape[axis] // k], 2)
    return ops.reshape(x, (*x.shape[:axis], *pair, *x.shape[axis + 1 :]))


def stride(rng, x, axis):
    step, size = rng.choice((-1, -2, 2, 3, 4, 5)), x.shape[axis]
    return ops.narrow(
        x, axis, 0 if step > 0 else size - 1, sizes.ceil_divide(size, abs(step)), step
    )


def pad(rng, x, axis):
    return ops.pad(x, [rng.choice([(0, 0), (0, 0), (1, 2), (0, 9), (3, 0)]) for _ in x.shape], 7)


def concat(rng, x, axis):
    half = ops.narrow(x, axis, 0, x.shape[axis] // 2)
    return ops.concat(rng.choices([x, half, x + 1, half * 2], k=rng.randint(2, 4)), axis)


def repeat(rng, x, axis):
    place, count = axis + rng.randint(0, 1), rng.choice((2, 3, 5))
    spaced = ops.unsqueeze(x, [place])
    return join(rng, ops.expand(spaced, put(spaced.shape, place, count)), axis + 1)


def gather(rng, x, axis):
    size = x.shape[axis]
    places = ops.iota([size]) * 7
    return ops.gather(x, ops.apply("rem", places, ops.from_size(sizes.maximum(size, 1))), axis=axis)


def add_ramp(rng, x, axis):
    ramp = ops.iota(put((1,) * x.rank, axis, x.shape[axis]), axis)
    return x + (ramp & 3).astype(x.dtype)


def reduce(rng, x, axis):
    axes = {axis, *rng.sample(range(x.rank), rng.randint(0, x.rank - 1))}
    return ops.reduce(x, rng.choice(("add", "add", "max", "min")), axes)


def pool(rng, x, axis):
    if x.rank not in (3, 4):
        return x
    count, reach = x.rank - 2, rng.choice((1, 2))
    return composites.pool(
        x,
        combine=rng.choice(("add", "max")),
        kernel=(reach + 1,) * count,
        strides=(rng.choice((1, 2)),) * count,
        dilations=(1,) * count,
        pads=((reach // 2, reach),) * count,
    )


def cumulate(rng, x, axis):
    return ops.cumulate(x, rng.choice(("add", "max")), axis)


def curve(rng, x, axis):
    return ops.tanh(x) + ops.sigmoid(x)


def softmax(rng, x, axis):
    return rng.choice((composites.softmax, composites.log_softmax))(x, axis=axis)


def normalize(rng, x, axis):
    axes = tuple(sorted({axis, rng.randrange(x.rank)}))
    return rng.choice((composites.layer_norm, composites.rms_norm))(x, axes=axes, epsilon=1.0)


MOVES = (transpose, transpose, join, divide, stride, pad, concat, repeat, gather, add_ramp)
EXACT = (*MOVES, reduce, reduce, pool, cumulate)
ROUNDED = (*MOVES, curve, softmax, normalize)


def draw_type(rng):
    while True:
        shape = rng.choices(LENGTHS, k=rng.randint(1, 4))
        for symbol in (N, M):
            if rng.random() < 0.5:
                shape[rng.randrange(len(shape))] = symbol
        if math.prod(60 if size in (N, M) else size for size in shape) < 30_000:
            return Type(rng.choice((F32, F32, F32, F32, F64, I32, I64, U8)), tuple(shape))


def chain(seed, x):
    """Sums of small integers are exact in any order. Curves and norms come last."""
    rng = random.Random(seed)
    steps = rng.choices(EXACT, k=rng.randint(1, 3))
    if x.dtype.is_float and rng.random() < 0.5:
        steps = [*rng.choices(MOVES, k=rng.randint(0, 2)), *rng.choices(ROUNDED[-3:])]
        steps += rng.choices(MOVES, k=rng.randint(0, 1))
    for step in steps:
        x = step(rng, x, rng.randrange(x.rank))
    return x + 1


def check(seed):
    rng = random.Random(seed)
    types = [draw_type(rng) for _ in range(CHAINS)]

    def build(*inputs):
        return [chain(f"{seed}.{k}", x) for k, x in enumerate(inputs)]

    actual, expected = compiled(build, types), interpreted(build, types)
    numbers = np.random.default_rng(seed)
    for run, (n, m) in enumerate(RUNS):
        shapes = [[{N: n, M: m}.get(size, size) for size in x.shape] for x in types]
        arrays = [numbers.integers(-4, 5, s).astype(x.dtype.storage) for s, x in zip(shapes, types)]
        results = actual(*(fenced(array, at_end=run % 2) for array in arrays))
        for k, pair in enumerate(zip(results, expected(*arrays))):
            tolerance = 2e-5 if pair[0].dtype.kind == "f" else 0
            message = f"chain {k} on {types[k]} with n={n}, m={m}"
            np.testing.assert_allclose(*pair, tolerance, tolerance, err_msg=message, strict=True)
        for result, alone in zip(results, actual(*arrays, threads=1)):
            assert result.tobytes() == alone.tobytes()


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(8, 120))]
)
def test_chains_agree_with_the_interpreter(seed):
    check(seed)

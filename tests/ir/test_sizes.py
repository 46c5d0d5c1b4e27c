"""Symbolic sizes mean what the same arithmetic means on plain integers."""

import itertools
import operator
import random

import pytest

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.term import substitute

N, M, Z = sizes.symbol("n"), sizes.symbol("m"), sizes.symbol("z", signed=True)
I = sizes.counter("i", N + 1)  # noqa: E741
POINTS = [
    {N: n, M: m, Z: z, I: i}
    for n, m, z in itertools.product((0, 1, 2, 7), (0, 1, 4, 12), (-5, 0, 3))
    for i in {0, n // 2, n}
]
OPERATIONS = [
    *((f, f) for f in (operator.add, operator.sub, operator.mul) * 2),
    (sizes.minimum, min),
    (sizes.maximum, max),
    (sizes.less, operator.lt),
    (sizes.equal, operator.eq),
]
DIVISIONS = [
    (sizes.floor_divide, operator.floordiv),
    (operator.mod, operator.mod),
    (sizes.ceil_divide, lambda a, b: -(-a // b)),
]


def at(size, point):
    return substitute(size, {sizes.as_symbol(name): number for name, number in point.items()})


def random_size(rng, depth):
    """A size, and its value at each point."""
    if depth == 0:
        leaf = rng.choice([N, M, Z, I, N, I, rng.randint(-3, 8)])
        return leaf, [point.get(leaf, leaf) for point in POINTS]
    a, left = random_size(rng, depth - 1)
    if rng.random() < 0.35:
        b = rng.choice([2, 3, 4, 6, N + 1, 2 * M + 2])
        right, (symbolic, plain) = [at(b, point) for point in POINTS], rng.choice(DIVISIONS)
    else:
        (b, right), (symbolic, plain) = (
            random_size(rng, rng.randrange(depth)),
            rng.choice(OPERATIONS),
        )
    return symbolic(a, b), list(map(plain, left, right))


@pytest.mark.parametrize("seed", range(10))
def test_a_size_has_the_value_of_its_arithmetic_and_every_proof_holds(seed):
    rng = random.Random(seed)
    for _ in range(20):
        (a, values), (b, others) = (random_size(rng, rng.randint(1, 4)) for _ in "ab")
        for position in rng.sample(range(len(POINTS)), 12):
            assert at(a, POINTS[position]) == values[position], (a, POINTS[position])
        low, high = sizes.interval(a)
        assert low <= min(values) and max(values) <= high, a
        assert not sizes.at_most(a, b) or all(map(operator.le, values, others)), (a, b)
        assert a != b or values == others, a


def test_equal_polynomials_are_one_object():
    assert (N + M) * (N - M) is N * N - M * M
    assert (6 * N * M + 4 * N) // (2 * N) is 3 * M + 2
    assert N // 2 // 3 is N // 6


@pytest.mark.parametrize("shape", [(2, 3, 4), (N, 3), (N, M, 5), (1, N, 1, M)])
def test_joining_an_index_and_splitting_it_again_cancels(shape):
    index = tuple(sizes.counter(f"i{axis}", size) for axis, size in enumerate(shape))
    assert sizes.unravel(sizes.ravel(index, shape), shape) == index

"""The value that an op's formula gives is the one that NumPy gives."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from onnxkiln_passes.ir import evaluate, expr, ops, sizes
from onnxkiln_passes.ir import primitives as p
from onnxkiln_passes.ir.dtypes import F32
from onnxkiln_passes.ir.errors import IRError
from onnxkiln_passes.ir.term import substitute


def computed(op, *arrays, **attrs):
    return op.compute([ops.constant(array) for array in arrays], attrs)


def draw(rng, shape):
    """Whole numbers, so that sums are exact, in a random order in memory."""
    order = rng.permutation(len(shape))
    array = rng.integers(-9, 9, np.take(shape, order)).astype(np.float32)
    return array.transpose(np.argsort(order))[:: rng.choice([1, -1])]


def comparisons(rng):
    shape = tuple(
        rng.choice([0, 1, 2, 3, 4, 5], rng.integers(1, 5), p=[0.05, *[0.19] * 5]).tolist()
    )
    x, rank = draw(rng, shape), len(shape)
    axis, perm = int(rng.integers(rank)), tuple(rng.permutation(rank).tolist())
    yield computed(p.transpose, x, perm=perm), x.transpose(perm)
    yield computed(p.reshape, x, shape=p.take(shape, perm)), x.reshape(p.take(shape, perm))
    yield computed(p.broadcast, x, shape=(2, *shape)), np.broadcast_to(x, (2, *shape))
    y = draw(rng, [rng.choice([1, n]) for n in shape[axis:]])
    yield computed(p.elementwise, x, y, fn="sub"), x - y
    yield computed(p.concat, x, -x, x, axis=axis), np.concatenate([x, -x, x], axis)
    pads = tuple(map(tuple, rng.integers(0, 3, (rank, 2)).tolist()))
    yield computed(p.pad, x, np.float32(7), pads=pads), np.pad(x, pads, constant_values=7)
    axes = tuple(sorted(perm[: axis + 1]))
    yield computed(p.reduce, x, combine="add", axes=axes), x.sum(axes, keepdims=True)
    yield (
        computed(p.reduce, x, combine="max", axes=axes),
        x.max(axes, keepdims=True, initial=-np.inf),
    )
    if rank > 1:
        w = draw(rng, [*(rng.choice([1, n]) for n in shape[:-2]), shape[-1], 3])
        yield computed(p.matmul, x, w), x @ w
    if x.size:
        steps = tuple(rng.choice([1, 2, -1, -2], rank).tolist())
        part = x[tuple(slice(None, None, step) for step in steps)]
        starts = tuple(0 if step > 0 else n - 1 for n, step in zip(shape, steps))
        yield computed(p.slice, x, starts=starts, steps=steps, shape=part.shape), part
        indices = rng.integers(-shape[axis], shape[axis], (2, 3))
        yield computed(p.gather, x, indices, axis=axis), np.take(x, indices, axis)
        size = int(rng.integers(shape[axis])) + 1
        windows = computed(p.window, x, axis=axis, size=size, stride=1, dilation=1)
        yield windows, sliding_window_view(x, size, axis)


@pytest.mark.parametrize("slab", [evaluate._SLAB, 16], ids=["whole", "in slabs"])
@pytest.mark.parametrize("seed", range(20))
def test_each_primitive_agrees_with_numpy(seed, slab, monkeypatch):
    monkeypatch.setattr(evaluate, "_SLAB", slab)
    for actual, expected in comparisons(np.random.default_rng(seed)):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_movement_gives_a_view():
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    assert np.shares_memory(computed(p.transpose, x, perm=(2, 0, 1)), x)
    assert np.shares_memory(computed(p.reshape, x, shape=(6, 4)), x)
    assert computed(p.broadcast, np.float32(1), shape=(1 << 20, 1 << 20)).strides == (0, 0)


@pytest.mark.parametrize(("size", "index"), [(3, 3), (3, -4), (0, 0)])
def test_an_index_out_of_range_is_an_error(size, index):
    with pytest.raises(IRError, match="out of range"):
        computed(p.gather, np.zeros(size, np.float32), np.array([index]), axis=0)


def test_a_substitution_leaves_a_reductions_own_counter_alone():
    x = expr.Buffer("x", F32, (9, 9))
    row, own = sizes.Counter("row", 9), sizes.Counter("own", 9)
    total = expr.Reduce("add", (own,), x[row.size, own.size])
    placed = substitute(total + x[0, own.size], {row: 2, own: 5})
    assert placed is expr.Reduce("add", (own,), x[2, own.size]) + x[0, 5]

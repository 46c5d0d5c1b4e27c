"""Kinds of kernel that the default schedule treats specially, against the interpreter."""

import numpy as np
import pytest
from ir_programs import compiled, fenced, interpreted

from onnxkiln_passes.ir import composites, ops, sizes
from onnxkiln_passes.ir.dtypes import F32
from onnxkiln_passes.ir.graph import Type

N, M = sizes.symbol("n"), sizes.symbol("m")


def group_norm(x):
    normal = composites.layer_norm(ops.reshape(x, [N, M, 4, 5]), axes=(1, 3), epsilon=1e-5)
    return ops.reshape(normal, x.shape)


def mixed_rows(x):
    """No loop over the result runs along the softmax's rows."""
    return ops.swap_last(ops.reshape(composites.softmax(x, axis=2), [N, 10, 6]))


def channel_shuffle(x, y):
    halves = ops.reshape(ops.concat([x, y * 2], 2), [N, M, 2, 29])
    return ops.reshape(ops.swap_last(halves), [N, M, 58])


def padded_channels_last(x):
    return ops.pad(ops.move_axis(x, 0, 2), [(3, 3), (3, 2), (0, 0)])


SIZES = [(0, 3), (1, 1), (2, 5), (3, 409), (21, 37), (1, 2500)]
KINDS = {
    "group norm": (group_norm, [(N, M, 20)], SIZES),
    "mixed rows": (mixed_rows, [(N, 4, 15)], SIZES),
    "channel shuffle": (channel_shuffle, [(N, M, 29)] * 2, SIZES),
    "padded channels last": (padded_channels_last, [(3, N, M)], SIZES),
    "transposition": (lambda x: ops.swap_last(x) + 1, [(N, M)], [*SIZES, (131, 200)]),
    "whole sum": (lambda x: ops.reduce(abs(x), "add", [0, 1]), [(N, M)], [*SIZES, (300, 1001)]),
    "long softmax": (lambda x: composites.softmax(x, axis=1), [(N, 70_001)], SIZES[:3]),
    "softmax down": (lambda x: composites.softmax(x, axis=0), [(19, M)], SIZES),
    "run-time broadcast": (ops.maximum, [(3, N), (3, M)], [(1, 45), (45, 1), (45, 45), (0, 1)]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_of_kernel(kind):
    function, shapes, runs = KINDS[kind]
    program = lambda *inputs: [function(*inputs)], [Type(F32, shape) for shape in shapes]
    actual, expected = compiled(*program), interpreted(*program)
    rng = np.random.default_rng(0)
    for run, (n, m) in enumerate(runs):
        arrays = [rng.standard_normal([{N: n, M: m}.get(d, d) for d in s], "f") for s in shapes]
        (result,) = actual(*(fenced(array, at_end=run % 2) for array in arrays))
        (wanted,) = expected(*arrays)
        np.testing.assert_allclose(
            result, wanted, 0, 1e-5 * abs(wanted).max(initial=0), strict=True
        )
        assert result.tobytes() == actual(*arrays, threads=1)[0].tobytes()

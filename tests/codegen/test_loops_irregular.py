"""Sorts, against NumPy's stable one."""

import numpy as np
import pytest
from ir_programs import compiled, fenced

from onnxkiln_passes.ir import ops, sizes
from onnxkiln_passes.ir.dtypes import BOOL, F32, F64, I8, I64, U32
from onnxkiln_passes.ir.graph import Type

ROWS, LENGTH, COUNT = map(sizes.symbol, ("rows", "length", "count"))


def draws(rng, dtype, length):
    """Rows with many ties and every special value, then a rising row and a falling one."""
    if dtype.is_float:
        pool = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1e-40, *rng.standard_normal(40)]
    else:
        pool = [*dtype.limits, 0, 1, *rng.integers(0, 100, 40).tolist()]
    rows = rng.choice(np.array(pool, dtype.storage), (3, length))
    return np.stack([*rows, np.sort(rows[0]), np.sort(rows[0])[::-1]])


@pytest.mark.parametrize("dtype", [F32, F64, I8, U32, I64], ids=str)
def test_sorts_are_stable_and_put_nan_last(dtype):
    run = compiled(
        lambda x, _: [ops.sort(x, COUNT), ops.sort(x, COUNT, descending=True), ops.sort(x)],
        [Type(dtype, (ROWS, LENGTH)), Type(BOOL, (COUNT,))],
    )
    rng = np.random.default_rng(0)
    for length in (0, 1, 2, 7, 31, 32, 33, 41, 64, 65, 100, 1000):
        x = draws(rng, dtype, length)
        ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
        rising, falling = (np.argsort(keys, kind="stable") for keys in (ranks, -ranks))
        for count in {min(count, length) for count in (0, 1, 5, 12, 13, 40, 300, length)}:
            results = run(fenced(x, at_end=count % 2), np.zeros(count, bool))
            for result, expected in zip(results, (rising[:, :count], falling[:, :count], rising)):
                np.testing.assert_array_equal(result, expected, strict=True)

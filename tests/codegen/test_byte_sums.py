"""However weights are split, they add up again, and no sum of bytes can overflow 16 bits."""

import numpy as np
import pytest

from onnxkiln.codegen.instructions.byte_sums import best_group, excess, fitting
from onnxkiln_passes.ir.dtypes import I16
from onnxkiln_passes.ir.expr import Buffer, Formula


def fits(steps, group):
    terms = steps.astype(int).reshape(-1, group, steps.shape[1] // 2, 2)
    highest, lowest = (255 * np.clip(terms, *ends).sum((1, 3)) for ends in [(0, 999), (-999, 0)])
    return highest.max(initial=0) <= 32767 and lowest.min(initial=0) >= -32768


@pytest.mark.parametrize("group", [0, 1, 2, 4])
@pytest.mark.parametrize("spread", [1, 20, 60, 999])
def test_the_parts_are_exact_and_add_up(group, spread):
    steps = np.random.default_rng(spread).normal(0, spread, (24, 64)).clip(-255, 255).astype("i2")
    main, (numbers, further) = fitting(steps, group), excess(steps, group)
    assert list(numbers) == sorted(numbers)
    assert all(np.array_equal(part, part.astype(np.int8)) for part in (main, further))
    assert not group or (fits(main, group) and fits(further, 1))
    np.add.at(main, numbers, further)
    np.testing.assert_array_equal(main, steps)


def test_smaller_weights_are_summed_in_larger_groups():
    noise = np.random.default_rng(0).standard_normal((300, 200))
    w = Buffer("w", I16, noise.shape)
    samples = [*((noise * s).clip(-128, 127) for s in (6, 18, 27, 70)), noise + 100, noise * 999]
    groups = [best_group(Formula.of(w), {w: sample.astype("i2")}) for sample in samples]
    assert groups == [4, 2, 1, 0, 0, None]

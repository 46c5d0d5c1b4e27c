"""Exact sums of products of bytes, on a CPU that makes them in 16 bits.

A step multiplies four bytes by four weights. Without VNNI, x86 leaves two 16-bit sums of two
products each, and it is fastest to add up a `group` of steps before widening them. That is exact
if the weights of each sum are small enough. The few that are not leave their excess to later steps.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onnxkiln_passes.ir.dtypes import Array
from onnxkiln_passes.ir.evaluate import evaluate, static
from onnxkiln_passes.ir.expr import Buffer, Formula

_MOST_OF_A_SIGN = 128  # 255 times this fits 16 bits.
_SAMPLED_DEPTH, _SAMPLED_COLUMNS = 512, 64

# The time of a step in each size of group. Group 0 is two steps of int16 pairs.
STEP_TIMES = {0: 1.0, 1: 0.8, 2: 0.65, 4: 0.6}
_FURTHER_STEP_TIME = 1.5


def best_group(weights: Formula, arrays: Mapping[Buffer, Array]) -> int | None:
    """From a sample of int16 `[..., depth, columns]`. None if they are far from being bytes."""
    *lead, depth, columns = static(weights.shape)
    shape = min(depth, _SAMPLED_DEPTH), min(columns, _SAMPLED_COLUMNS)
    middle, stride = [n // 2 for n in lead], columns // shape[1]
    part = Formula(weights.dtype, shape, lambda i: weights[(*middle, i[0], i[1] * stride)])
    sample = np.pad(evaluate(part, arrays), [(0, -n % 16) for n in shape])
    if sample.min() < -255 or sample.max() > 255:
        return None
    steps = sample.reshape(-1, 4, sample.shape[1] // 16, 16).transpose(2, 0, 3, 1).reshape(-1, 64)

    def time(group: int) -> float:
        further = len(excess(steps, group)[0]) if group else 0
        return STEP_TIMES[group] + _FURTHER_STEP_TIME * further / len(steps)

    return min(STEP_TIMES, key=time)


def fitting(steps: Array, group: int) -> Array:
    """As much of int16 `[steps, 4 * columns]` as is exact. Group 0 is for sums in 32 bits."""
    kept = np.clip(steps, -128, 127)
    if group:
        terms = kept.reshape(-1, group, kept.shape[1] // 2, 2)
        above, below = (np.full_like(terms[:, 0, :, 0], s * _MOST_OF_A_SIGN) for s in (1, -1))
        for step, half in np.ndindex(group, 2):
            term = terms[:, step, :, half]
            np.clip(term, below, above, out=term)
            above -= np.maximum(term, 0)
            below -= np.minimum(term, 0)
    return kept


def excess(steps: Array, group: int) -> tuple[Array, Array]:
    """What `fitting` leaves, as single steps: the number of each, rising, and its weights."""
    numbers, left = np.arange(len(steps)), steps - fitting(steps, group)
    rounds = [(numbers[:0], left[:0])]
    while (some := left.any(1)).any():
        numbers, left = numbers[some], left[some]
        rounds.append((numbers, taken := fitting(left, min(group, 1))))
        left = left - taken
    numbers, weights = map(np.concatenate, zip(*rounds))
    order = np.argsort(numbers, kind="stable")
    return numbers[order], weights[order]

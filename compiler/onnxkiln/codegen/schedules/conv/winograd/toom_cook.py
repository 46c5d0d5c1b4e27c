"""Winograd's minimal filtering on one axis: `outputs` sums of `taps` taps in `points` products.

The polynomials are evaluated at zero, at pairs of opposite points, and at infinity.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from onnxkiln_passes.ir.dtypes import Array
from onnxkiln_passes.ir.expr import Expr

from ....emit.intrinsics import multiply_add

# For each number of products, the points that lose the least accuracy and are exact in binary.
_PAIRS = {1: (), 4: (1.0,), 6: (0.625, 1.5), 8: (1.0, 2.0, 0.5)}
POINT_COUNTS = (4, 6, 8)


def _combine(weights: Sequence[float] | Array, values: Sequence[Expr]) -> Expr:
    terms = sorted(((float(w), x) for w, x in zip(weights, values) if w), key=lambda t: t[0] != 1)
    (weight, first), *rest = terms
    total = first if weight == 1 else first * weight
    for weight, x in rest:
        total = (
            total + x
            if weight == 1
            else total - x
            if weight == -1
            else multiply_add(x, weight, total)
        )
    return total


@dataclass(frozen=True)
class ToomCook:
    taps: int
    points: int

    @property
    def outputs(self) -> int:
        return self.points - self.taps + 1

    @property
    def _roots(self) -> list[float]:
        return [0, *(sign * p for p in _PAIRS[self.points] for sign in (1, -1))]

    def filter_matrix(self) -> Array:
        """`[points, taps]`."""
        if self.points == 1:
            return np.ones((1, 1))
        roots = self._roots
        scales = [np.prod([p - q for q in roots if q != p]) for p in roots]
        rows = [float(p) ** np.arange(self.taps) / scale for p, scale in zip(roots, scales)]
        return np.array([*rows, np.arange(self.taps) == self.taps - 1])

    def transform_input(self, x: Sequence[Expr]) -> list[Expr]:
        if self.points == 1:
            return list(x)
        roots = self._roots

        def vanishing(*spared: float) -> Array:
            return np.round(polyfromroots([q for q in roots if q not in spared]), 12)

        results = [_combine(vanishing(0), x)]
        for p in _PAIRS[self.points]:
            odd, even = (_combine(vanishing(p, -p), x[shift:]) for shift in (0, 1))
            results += [_combine([1, sign * p], [even, odd]) for sign in (1, -1)]
        return [*results, _combine(vanishing(), x)]

    def transform_output(self, m: Sequence[Expr]) -> list[Expr]:
        if self.points == 1:
            return list(m)
        pairs = list(zip(m[1:-1:2], m[2:-1:2]))
        parts = [[a + b for a, b in pairs], [a - b for a, b in pairs]]
        return [
            _combine(
                [k == 0, *(p**k for p in _PAIRS[self.points]), k == self.outputs - 1],
                [m[0], *parts[k % 2], m[-1]],
            )
            for k in range(self.outputs)
        ]

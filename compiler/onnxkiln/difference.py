"""How far results are from a reference's."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np


def relative_error(actual: Any, expected: Any) -> float:
    """The relative L2 error; for lists and maps, that of the worst element.

    A difference in structure, type, shape or text, or in where values are not finite, is infinite.
    """
    if expected is None or actual is None:
        return 0.0 if actual is expected else math.inf
    if isinstance(expected, Mapping):
        if not isinstance(actual, Mapping) or actual.keys() != expected.keys():
            return math.inf
        return relative_error(
            np.array([actual[key] for key in expected]), np.array(list(expected.values()))
        )
    if isinstance(expected, list | tuple):
        if not isinstance(actual, list | tuple) or len(actual) != len(expected):
            return math.inf
        return max(map(relative_error, actual, expected), default=0.0)
    return _tensor_error(np.asarray(actual), np.asarray(expected))


def _tensor_error(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape:
        return math.inf
    if expected.dtype.kind in "OUS":
        return 0.0 if actual.tolist() == expected.tolist() else math.inf
    if actual.dtype != expected.dtype:
        return math.inf
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected) & np.isfinite(actual)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf
    actual, expected = actual[finite], expected[finite]
    # Scaling keeps the squares finite. Not np.linalg.norm, whose BLAS threads go on spinning.
    scale = np.abs(expected).max(initial=0.0) or 1.0
    distance = math.sqrt(np.square((actual - expected) / scale).sum())
    return distance / (math.sqrt(np.square(expected / scale).sum()) or 1.0)

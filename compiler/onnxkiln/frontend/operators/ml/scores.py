"""What classifiers and regressors do with their raw scores."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from onnxkiln_passes.ir import composites, ops
from onnxkiln_passes.ir.dtypes import I32
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value

from ...registry import Site
from .lookup import table_of


def _softmax_of_nonzero(x: Value) -> Value:
    weights = ops.where(abs(x) > 1e-7, ops.exp(x - ops.reduce(x, "max", [1])), 0)
    return weights / ops.reduce(weights, "add", [1])


def _probit(chance: Value) -> Value:
    """By Winitzki's approximation of the inverse error function, which ONNX's reference uses."""
    x = chance * 2 - 1
    log = ops.log((1 - x) * (1 + x))
    middle = log * 0.5 + 2 / (math.pi * 0.147)
    size = ops.sqrt(ops.sqrt(middle * middle - log / 0.147) - middle) * math.sqrt(2)
    return ops.where(x < 0, -size, size)


# In the order of their numbers.
TRANSFORMS: dict[str, Callable[[Value], Value]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": lambda scores: composites.softmax(scores, axis=1),
    "LOGISTIC": ops.sigmoid,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": _probit,
}


def transform(scores: Value, name: str) -> Value:
    """`scores` is [rows, columns]."""
    require(name in TRANSFORMS, f"there is no post_transform {name!r}")
    return TRANSFORMS[name](scores)


def class_labels(node: Site, strings: Sequence[str], integers: Sequence[int]) -> Value:
    require(strings or integers, "it has no class labels")
    return table_of(node, strings, integers)


def best_class(scores: Value) -> Value:
    """The first column with the greatest score, or column 0 in a row with NaN."""
    lower = scores < ops.reduce(scores, "max", [1])
    last = ops.from_size(scores.shape[1] - 1, I32)
    columns = ops.where(lower, last, ops.iota(scores.shape[1:]).astype(I32))
    return ops.collapse(columns, "min", [1])


def above(score: Value, threshold: float) -> Value:
    """Class 1 or class 0, from one column of scores."""
    return ops.squeeze(score > threshold, [1]).astype(I32)

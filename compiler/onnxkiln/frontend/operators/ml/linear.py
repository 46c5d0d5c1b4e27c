"""Linear models and support vector machines."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from onnxkiln_passes.ir import control, ops
from onnxkiln_passes.ir.dtypes import F32, I32
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Size

from ...registry import Site, converts
from ..microsoft.fused import pairwise_distance
from . import DOMAIN, as_rows
from .scores import above, best_class, class_labels, transform


def _matrix(numbers: Sequence[float], rows: int) -> Value:
    require(rows > 0 and len(numbers) % rows == 0, f"{len(numbers)} weights are not {rows} rows")
    return ops.constant(np.reshape(numbers, (rows, -1)), F32)


def _affine(
    x: Value, coefficients: Sequence[float], intercepts: Sequence[float], rows: int
) -> Value:
    product = ops.matmul(as_rows(x).astype(F32), ops.swap_last(_matrix(coefficients, rows)))
    return product + ops.constant(intercepts, F32) if intercepts else product


@converts("LinearRegressor", domain=DOMAIN)
def linear_regressor(
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Value:
    return transform(_affine(x, coefficients, intercepts, targets), post_transform)


@converts("LinearClassifier", domain=DOMAIN)
def linear_classifier(
    x: Value,
    *,
    node: Site,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Value, Value]:
    labels = class_labels(node, classlabels_strings, classlabels_ints)
    columns = len(intercepts or classlabels_strings or classlabels_ints)
    scores = _affine(x, coefficients, intercepts, columns)
    if columns == 1 and labels.count == 2:
        positive = transform(scores, "LOGISTIC") if post_transform == "LOGISTIC" else scores
        return ops.gather(labels, above(scores, 0)), ops.concat([1 - positive, positive], 1)
    return ops.gather(labels, best_class(scores)), transform(scores, post_transform)


def _kernel(x: Value, vectors: Value, kind: str, parameters: Sequence[float]) -> Value:
    """[rows, vectors]."""
    require(kind in ("LINEAR", "POLY", "RBF", "SIGMOID"), f"there is no kernel_type {kind!r}")
    gamma, offset, degree = parameters or (0.0, 0.0, 0.0)
    x = as_rows(x).astype(F32)
    if kind == "RBF":
        return ops.exp(pairwise_distance(x, vectors) * -gamma)
    dots = ops.matmul(x, ops.swap_last(vectors))
    if kind == "POLY":
        return ops.apply("pow", dots * gamma + offset, degree)
    return dots if kind == "LINEAR" else ops.tanh(dots * gamma + offset)


@converts("SVMRegressor", domain=DOMAIN)
def svm_regressor(
    x: Value,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Value:
    if n_supports:
        x = _kernel(x, _matrix(support_vectors, n_supports), kernel_type, kernel_params)
    score = _affine(x, coefficients, rho[:1], 1)
    return (score > 0).astype(F32) * 2 - 1 if one_class else transform(score, post_transform)


def _couple(wins: Value) -> Value:
    """Class probabilities from pairwise ones, [rows, classes, classes] with a zero diagonal.

    This is the second method of Wu, Lin and Weng (2004). It stops when LIBSVM's does, row by row.
    """
    rows, classes, _ = wins.shape
    assert isinstance(classes, int)
    losses, column = ops.swap_last(wins), ops.iota([classes])
    diagonal = ops.reduce(losses * losses, "add", [2])
    q = ops.where(ops.equal(ops.unsqueeze(column, [1]), column), diagonal, -(wins * losses))

    def slopes(p: Value) -> Value:
        """How far each entry of Qp is from their weighted mean."""
        qp = ops.collapse(q * ops.unsqueeze(p, [1]), "add", [2])
        return qp - ops.reduce(p * qp, "add", [1])

    def improve(k: Size, p: Value) -> control.Iteration:
        step = -ops.narrow(slopes(p) / ops.squeeze(diagonal, [2]), 1, k, 1)
        moved = ops.where(ops.equal(column, ops.from_size(k)), p + step, p)
        return control.Iteration([moved / (1 + step)])

    def sweep(_: Size, p: Value) -> control.Iteration:
        unsettled = ops.reduce(abs(slopes(p)), "max", [1]) >= 0.005 / classes
        (better,) = control.loop(classes, [p], improve)
        (proceed,) = ops.to_sizes(ops.reduce(unsettled, "max", [0]))
        return control.Iteration([ops.where(unsettled, better, p)], proceed=proceed)

    return control.loop(100, [ops.full((rows, classes), 1 / classes, wins.dtype)], sweep)[0]


def _pair_scores(kernels: Value, coefficients: Sequence[float], per_class: Sequence[int]) -> Value:
    """For each pair of classes, the sum over the support vectors of both."""
    others, weights = len(per_class) - 1, ops.swap_last(_matrix(coefficients, len(per_class) - 1))
    require(weights.shape[0] == sum(per_class), "the coefficients do not fit the support vectors")
    products = [
        ops.matmul(ops.narrow(kernels, 1, start, count), ops.narrow(weights, 0, start, count))
        for start, count in zip(accumulate(per_class, initial=0), per_class)
    ]
    sums, (i, j) = ops.concat(products, 1), np.triu_indices(len(per_class), 1)
    places = (i * others + j - 1, j * others + i)
    first, second = (ops.gather(sums, ops.constant(each), axis=1) for each in places)
    return first + second


@converts("SVMClassifier", domain=DOMAIN)
def svm_classifier(
    x: Value,
    *,
    node: Site,
    coefficients: Sequence[float],
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
) -> tuple[Value, Value]:
    labels = class_labels(node, classlabels_strings, classlabels_ints)
    classes = len(classlabels_strings or classlabels_ints)
    if not sum(vectors_per_class):
        scores = _affine(x, coefficients, rho[:1], classes)
        return ops.gather(labels, best_class(scores)), transform(scores, post_transform)
    require(len(vectors_per_class) == classes > 1, "vectors_per_class does not fit the classes")
    kernels = _kernel(
        x, _matrix(support_vectors, sum(vectors_per_class)), kernel_type, kernel_params
    )
    first, second = np.triu_indices(classes, 1)
    scores = _pair_scores(kernels, coefficients, vectors_per_class) + ops.constant(rho, F32)
    # Each pair's score, at [first, second] and at [second, first].
    pair = np.zeros((classes, classes), np.int32)
    pair[first, second] = pair[second, first] = range(len(first))
    upper = ops.constant(np.triu(np.ones(pair.shape, bool), 1))

    def by_class(ahead: Value, behind: Value) -> Value:
        ahead, behind = (ops.gather(each, ops.constant(pair), axis=1) for each in (ahead, behind))
        return ops.where(upper, ahead, ops.where(ops.swap_last(upper), behind, 0))

    won = (scores > 0).astype(I32)
    votes = ops.collapse(by_class(won, 1 - won), "add", [2])
    if prob_a:
        chance = ops.sigmoid(-(scores * ops.constant(prob_a, F32) + ops.constant(prob_b, F32)))
        chance = ops.clamp(chance, 1e-7, 1 - 1e-7)
        scores = _couple(by_class(chance, 1 - chance))
    elif classes == 2:
        scores = ops.concat([-scores, scores], 1)
    return ops.gather(labels, best_class(votes)), transform(scores, post_transform)

"""The three tree ensemble operators, read into a `Forest`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxkiln_passes.ir import ops
from onnxkiln_passes.ir.dtypes import F32, F64, Array
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value

from ...registry import Site, converts
from . import DOMAIN, as_rows
from .forest import Forest, Mode, Votes, predict
from .lookup import data_of
from .scores import TRANSFORMS, above, best_class, class_labels, transform

_AGGREGATES = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}


def _features(x: Value) -> Value:
    return as_rows(x if x.dtype is F64 else x.astype(F32))


def _columns(attributes: Mapping[str, Any], dtype: Any, *names: str) -> list[Array]:
    """Attributes of one length, each given as a list or as a tensor."""
    given = [attributes.get(f"{name}_as_tensor") or attributes.get(name, ()) for name in names]
    columns = [np.array(data_of(x) if isinstance(x, Value) else x, dtype) for x in given]
    require(len(set(map(len, columns))) == 1, f"{', '.join(names)} differ in length")
    return columns


def _nan_is_true(attributes: Mapping[str, Any], count: int) -> Array:
    (flags,) = _columns(attributes, bool, "nodes_missing_value_tracks_true")
    return np.append(flags, np.zeros(count, bool))[:count]


def _aggregate(x: Value, forest: Forest, votes: Votes, targets: int, function: str) -> Value:
    require(function in _AGGREGATES, f"there is no aggregate_function {function!r}")
    require(len(forest.roots) and targets > 0, "it has no trees or no targets")
    require(len(votes.weight) == len(votes.leaf), "the weights and the leaves differ in number")
    total = predict(x, forest, votes, targets, _AGGREGATES[function])
    return total / len(forest.roots) if function == "AVERAGE" else total


def _read_by_ids(x: Value, attributes: Mapping[str, Any], prefix: str) -> tuple[Forest, Votes]:
    """From the form in which a node is named by the id of its tree and its id within it."""
    names = ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids")
    tree, own, feature, if_true, if_false = _columns(
        attributes, np.int64, *(f"nodes_{name}" for name in names)
    )
    (threshold,) = _columns(attributes, x.dtype.storage, "nodes_values")
    codes = {"LEAF": -1, **Mode.__members__}
    modes = attributes.get("nodes_modes", ())
    require(set(modes) <= codes.keys() - {"BRANCH_MEMBER"}, "one of nodes_modes is unknown")
    require(len(modes) == len(threshold) == len(tree) > 0, "the nodes' lists differ in length")
    mode = np.array([codes[name] for name in modes], np.int64)
    inner = mode >= 0
    references = np.where(inner, np.cumsum(inner) - 1, ~(np.cumsum(~inner) - 1))
    keys = (tree << 32) + own
    order = np.argsort(keys)

    def refer(trees: Array, ids: Array) -> Array:
        wanted = (trees << 32) + ids
        found = order[np.minimum(np.searchsorted(keys, wanted, sorter=order), len(keys) - 1)]
        require(np.array_equal(keys[found], wanted), "a tree refers to a node that it lacks")
        return np.asarray(references[found])

    forest = Forest(
        references[np.sort(np.unique(tree, return_index=True)[1])],
        feature[inner],
        mode[inner],
        threshold[inner],
        refer(tree[inner], if_true[inner]),
        refer(tree[inner], if_false[inner]),
        _nan_is_true(attributes, len(mode))[inner],
    )
    *voters, target = _columns(
        attributes, np.int64, f"{prefix}_treeids", f"{prefix}_nodeids", f"{prefix}_ids"
    )
    (weight,) = _columns(attributes, x.dtype.storage, f"{prefix}_weights")
    require(len(weight) == len(target), "the weights and the leaves differ in number")
    leaf = ~refer(*voters)
    return forest, Votes(leaf[leaf >= 0], target[leaf >= 0], weight[leaf >= 0])


def _plus_base(scores: Value, base: Array) -> Value:
    return scores + ops.constant(base, scores.dtype) if len(base) else scores


@converts("TreeEnsembleRegressor", domain=DOMAIN)
def tree_ensemble_regressor(
    x: Value,
    *,
    n_targets: int = 1,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **attributes: Any,
) -> Value:
    x = _features(x)
    forest, votes = _read_by_ids(x, attributes, "target")
    if n_targets == 1:  # skl2onnx may list a leaf many times. ONNX Runtime counts the first.
        first = np.unique(votes.leaf, return_index=True)[1]
        votes = Votes(*(column[first] for column in votes))
    scores = _aggregate(x, forest, votes, n_targets, aggregate_function)
    (base,) = _columns(attributes, np.float64, "base_values")
    return transform(_plus_base(scores, base), post_transform).astype(F32)


@converts("TreeEnsembleClassifier", domain=DOMAIN)
def tree_ensemble_classifier(
    x: Value,
    *,
    node: Site,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **attributes: Any,
) -> tuple[Value, Value]:
    x, labels = _features(x), class_labels(node, classlabels_strings, classlabels_int64s)
    classes = len(classlabels_strings or classlabels_int64s)
    forest, votes = _read_by_ids(x, attributes, "class")
    (base,) = _columns(attributes, np.float64, "base_values")
    if classes == 2 and len(np.unique(votes.target)) == 1:
        # One score stands for the second class: a probability, unless it can be negative.
        votes.target[:] = 0
        score = _plus_base(_aggregate(x, forest, votes, 1, "SUM"), base[:1])
        is_chance = post_transform != "LOGISTIC" and bool(np.all(votes.weight >= 0))
        best = above(score, 0.5 if is_chance else 0)
        scores = ops.concat([1 - score if is_chance else -score, score], 1)
    else:
        scores = _plus_base(_aggregate(x, forest, votes, classes, "SUM"), base)
        best = best_class(scores)
    return ops.gather(labels, best), transform(scores, post_transform).astype(F32)


@converts("TreeEnsemble", domain=DOMAIN, since=5)
def tree_ensemble(
    x: Value,
    *,
    n_targets: int = 1,
    aggregate_function: int = 1,
    post_transform: int = 0,
    **attributes: Any,
) -> Value:
    require(aggregate_function in range(4) and post_transform in range(5), "a function is unknown")
    dtype, x = x.dtype, _features(x)
    names = ("featureids", "modes", "truenodeids", "trueleafs", "falsenodeids", "falseleafs")
    feature, mode, if_true, true_is_leaf, if_false, false_is_leaf = _columns(
        attributes, np.int64, *(f"nodes_{name}" for name in names)
    )
    (roots,), (target,) = (
        _columns(attributes, np.int64, n) for n in ("tree_roots", "leaf_targetids")
    )
    (threshold,), (weight,), (values,) = (
        _columns(attributes, x.dtype.storage, name)
        for name in ("nodes_splits", "leaf_weights", "membership_values")
    )
    if_true, if_false = np.where(
        [true_is_leaf, false_is_leaf], [~if_true, ~if_false], [if_true, if_false]
    )
    references = np.concatenate([roots, if_true, if_false])
    fits = np.all((-len(target) <= references) & (references < len(mode)))
    require(fits and len(threshold) == len(mode), "a tree refers to a node that it lacks")
    require(np.all(mode <= Mode.BRANCH_MEMBER), "one of nodes_modes is unknown")
    # NaN ends each set.
    members = [run[:-1] for run in np.split(values, np.flatnonzero(np.isnan(values)) + 1)[:-1]]
    require(len(members) >= np.sum(mode == Mode.BRANCH_MEMBER), "membership_values lacks a set")
    nan_is_true = _nan_is_true(attributes, len(mode))
    forest = Forest(roots, feature, mode, threshold, if_true, if_false, nan_is_true, members)
    votes = Votes(np.arange(len(target)), target, weight)
    scores = _aggregate(x, forest, votes, n_targets, list(_AGGREGATES)[aggregate_function])
    return transform(scores, list(TRANSFORMS)[post_transform]).astype(dtype)

"""Lays out decision trees of every kind of branch as the table of the IR's `forest`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from onnxkiln_passes.ir import control, decision_trees, ops, sizes
from onnxkiln_passes.ir.decision_trees import BOUND, COLUMN, LEAF, NEXT, RECORD
from onnxkiln_passes.ir.dtypes import F64, I32, I64, U32, U64, Array
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.scalars import SCALARS, identity


class Mode(IntEnum):
    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6


@dataclass
class Forest:
    """Branches, as columns. A reference to a branch is its row, and to leaf `k` is `~k`."""

    roots: Array
    feature: Array
    mode: Array
    threshold: Array  # In the type in which features are compared.
    if_true: Array
    if_false: Array
    nan_is_true: Array
    members: Sequence[Array] = ()  # For each BRANCH_MEMBER, in order.

    def __post_init__(self) -> None:
        self._spell_out_sets()

    def _spell_out_sets(self) -> None:
        """Turns each test for equality or membership into a binary search."""
        added: list[tuple[Any, ...]] = []
        count, members = len(self.mode), iter(self.members)

        def search(row: int, values: Array, hit: int, miss: int, nan_hits: bool) -> tuple[Any, ...]:
            def branch(*fields: Any) -> int:
                added.append(fields)
                return count + len(added) - 1

            feature, middle = self.feature[row], len(values) // 2
            if not len(values):
                return feature, Mode.BRANCH_GTE, np.nan, hit, miss, nan_hits
            if middle == 0:
                closer = branch(feature, Mode.BRANCH_LEQ, values[0], hit, miss, nan_hits)
                return feature, Mode.BRANCH_GTE, values[0], closer, miss, nan_hits
            upper, lower = (
                branch(*search(row, half, hit, miss, nan_hits))
                for half in (values[middle:], values[:middle])
            )
            return feature, Mode.BRANCH_GTE, values[middle], upper, lower, nan_hits

        names = ("feature", "mode", "threshold", "if_true", "if_false", "nan_is_true")
        for row in np.flatnonzero(self.mode >= Mode.BRANCH_EQ).tolist():
            is_set = self.mode[row] == Mode.BRANCH_MEMBER
            values = np.unique(next(members)) if is_set else self.threshold[row : row + 1].copy()
            ends = self.if_true[row], self.if_false[row], self.nan_is_true[row]
            if self.mode[row] == Mode.BRANCH_NEQ:
                ends = ends[1], ends[0], False
            for name, field in zip(names, search(row, values, *ends)):
                getattr(self, name)[row] = field
        for name, column in zip(names, zip(*added)):
            old = getattr(self, name)
            setattr(self, name, np.append(old, np.array(column, old.dtype)))

    def levels(self) -> Iterator[tuple[Array, Array]]:
        """The references at each depth, and the tree that each is in."""
        nodes, trees = self.roots, np.arange(len(self.roots))
        for _ in range(len(self.mode) + 2):
            if not len(nodes):
                return
            yield nodes, trees
            nodes, trees = nodes[nodes >= 0], trees[nodes >= 0]
            children = [self.if_true[nodes], self.if_false[nodes]]
            pairs = np.unique((np.concatenate(children) * len(self.roots)) + np.tile(trees, 2))
            nodes, trees = np.divmod(pairs, len(self.roots))
        require(False, "a tree has a cycle")


class Votes(NamedTuple):
    """What leaves add to targets, as columns."""

    leaf: Array
    target: Array
    weight: Array


def _keys(x: Value, nan_is_high: Array) -> Value:
    """Unsigned integers in the order of the floats, with NaN below or above them all."""
    signed, unsigned = (I64, U64) if x.dtype is F64 else (I32, U32)
    bits, (least, greatest) = x.bitcast(signed), signed.limits
    ordered = ops.where(bits < 0, -(bits & greatest), bits) ^ least
    nan = ops.constant(nan_is_high, unsigned) * (unsigned.limits[1] - 1)
    return ops.where(x.apply("isnan", x), nan, ordered.bitcast(unsigned))


def _bounds(threshold: Array, mode: Array) -> Array:
    """The least key that is on the greater side of each comparison."""
    signed = np.dtype(f"i{threshold.itemsize}")
    limits, size = np.iinfo(signed), np.abs(threshold).view(signed)
    bound = np.where(threshold < 0, -size, size) + np.isin(mode, (Mode.BRANCH_LEQ, Mode.BRANCH_GT))
    never = np.where(mode <= Mode.BRANCH_LT, limits.min + 1, limits.max - 1).astype(signed)
    return np.asarray(np.where(np.isnan(threshold), never, bound) ^ limits.min).view(
        f"u{signed.itemsize}"
    )


def _lay_out(x: Value, forest: Forest, silent: int) -> tuple[Value, Value, Array]:
    """The keys, the table and where the roots are. One more root follows: the leaf `silent`."""
    require(np.all(forest.feature >= 0), "a feature's number is negative")
    features = int(forest.feature.max(initial=0)) + 1
    message = "the trees read {0} features, but there are {1}"
    control.check(sizes.less_equal(features, x.shape[1]), message, features, x.shape[1])
    true_is_low = forest.mode <= Mode.BRANCH_LT
    # A feature has two columns of keys if its branches send NaN both ways.
    columns, column = np.unique(
        forest.feature * 2 + (forest.nan_is_true ^ true_is_low), return_inverse=True
    )
    columns = columns if len(columns) else np.zeros(1, np.int64)
    every = np.array_equal(columns // 2, range(features))
    used = (
        ops.narrow(x, 1, 0, features)
        if every
        else ops.gather(x, ops.constant(columns // 2), axis=1)
    )
    keys = _keys(used, columns % 2)

    children = [forest.if_true, forest.if_false]
    roots = np.append(forest.roots, [~silent] * (2 - len(forest.roots) % 2))
    node = np.append(np.where(true_is_low, children, children[::-1]).T, roots).reshape(-1, 2)
    position: Array = np.arange(len(node))[:, None] * RECORD + [0, 1]
    is_leaf, row = node < 0, np.maximum(node, -1)
    table = np.zeros(len(node) * RECORD, keys.dtype.storage)
    bound = _bounds(forest.threshold, forest.mode)
    table[position + NEXT] = np.where(is_leaf, position, node * RECORD)
    table[position + COLUMN] = np.append(column, 0)[row]
    table[position + BOUND] = np.append(bound, np.array(keys.dtype.limits[1], bound.dtype))[row]
    table[position + LEAF] = np.where(is_leaf, ~node, 0)
    return keys, ops.constant(table), position[len(forest.mode) :].ravel()


def predict(x: Value, forest: Forest, votes: Votes, targets: int, combine: str) -> Value:
    """[rows, targets]: the add, min or max of the votes of the leaves that each row reaches."""
    require(np.all((votes.target >= 0) & (votes.target < targets)), "a target is out of range")
    levels = list(forest.levels())
    nodes, trees = map(np.concatenate, zip(*levels))
    leaves, trees = ~nodes[nodes < 0], trees[nodes < 0]
    silent = int(max(leaves.max(), votes.leaf.max(initial=0))) + 1  # A leaf with no vote.
    keys, table, roots = _lay_out(x, forest, silent)

    # Boosted trees each vote for one target, and are grouped by it. Other trees are one group.
    extremes = []
    for extreme, start in ((np.minimum, targets), (np.maximum, -1)):
        of_leaf, of_tree = np.full(silent, start), np.full(len(forest.roots), start)
        extreme.at(of_leaf, votes.leaf, votes.target)
        extreme.at(of_tree, trees, of_leaf[leaves])
        extremes.append(of_tree)
    width = targets if np.any(extremes[0] < extremes[1]) else 1
    groups = [np.flatnonzero(extremes[1] // width == k) for k in range(targets // width)]
    members = np.full((len(groups), max(1, *map(len, groups))), len(forest.roots))
    for row, group in zip(members, groups):
        row[: len(group)] = group

    # In float64 a sum of float32 votes does not depend on their order, so equal votes tie.
    neutral = identity(combine, x.dtype)
    weights = np.full((silent + 1, width), neutral, np.float64)
    ufunc: Any = SCALARS[combine].numpy
    ufunc.at(weights, (votes.leaf, votes.target % width), votes.weight)
    operands = keys, table, ops.constant(roots[members], table.dtype), ops.constant(weights)
    total = decision_trees.forest(*operands, depth=len(levels) - 1, combine=combine)
    total = ops.reshape(total.astype(x.dtype), (x.shape[0], targets))
    return total if combine == "add" else ops.where(ops.equal(total, neutral), 0, total)

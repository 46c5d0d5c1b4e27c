"""Decision trees as tables, and the walk through them: one comparison a level, with no branch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.dtypes import F64, I32, I64, Array
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.scalars import SCALARS, identity

# Deeper trees are walked this many levels at a time, until every row is at a leaf.
_UNROLLED_LEVELS = 16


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

    def depths(self) -> Array:
        depths = np.zeros(len(self.roots), np.int64)
        for depth, (_, trees) in enumerate(self.levels()):
            depths[trees] = depth
        return depths


class Slots(NamedTuple):
    """The roots, then two slots side by side for the children of each branch.

    A walk moves from a slot to `next`, or one further if `sign * x[feature] >= threshold`.
    A leaf's slot is its own `next`, and its threshold is NaN.
    """

    node: Array
    next: Array
    feature: Array
    negated: Array
    threshold: Array


def lay_out(forest: Forest) -> Slots:
    """NaN fails every comparison, so a branch that sends it to `if_true` tests the opposite."""
    flipped = forest.nan_is_true
    negated = np.isin(forest.mode, (Mode.BRANCH_LEQ, Mode.BRANCH_LT)) ^ flipped
    strict = np.isin(forest.mode, (Mode.BRANCH_LT, Mode.BRANCH_GT)) ^ flipped
    bound = np.where(negated, -forest.threshold, forest.threshold)
    with np.errstate(all="ignore"):
        bound = np.where(
            strict, np.where(bound == np.inf, np.nan, np.nextafter(bound, np.inf)), bound
        )
    bound[flipped & np.isnan(forest.threshold)] = -np.inf
    pairs = np.where(flipped, [forest.if_true, forest.if_false], [forest.if_false, forest.if_true])
    node = np.concatenate([forest.roots, pairs.T.ravel()])
    is_leaf, row = node < 0, np.where(node < 0, len(bound), node)
    return Slots(
        node,
        np.where(is_leaf, np.arange(len(node)), len(forest.roots) + 2 * node),
        np.append(forest.feature, 0)[row],
        np.append(negated, negated.any())[row],
        np.append(bound, bound.dtype.type(np.nan))[row],
    )


def walk(x: Value, slots: Slots, roots: Array, depth: int) -> Value:
    """The slot of the leaf that each row reaches from each root: [rows, *roots.shape]."""
    features = int(slots.feature.max(initial=0)) + 1
    message = "the trees read {0} features, but there are {1}"
    control.check(1 - sizes.less(x.shape[1], features), message, features, x.shape[1])
    # One word holds a slot's sign, feature and next slot, so that a level takes three loads.
    shift = len(slots.node).bit_length()
    word = I32 if shift + features.bit_length() < 32 and x.dtype is not F64 else I64
    sign, is_mixed = word.limits[0], len(set(slots.negated.tolist())) > 1
    packed = slots.next | slots.feature << shift | np.where(slots.negated & is_mixed, sign, 0)
    words, thresholds = ops.constant(packed, word), ops.constant(slots.threshold)
    rows = ops.iota((x.shape[0], *[1] * roots.ndim))
    bits = I64 if x.dtype is F64 else I32

    def descend(at: Value, levels: int) -> Value:
        for _ in range(levels):
            fields = ops.gather(words, at)
            value = ops.gather(x, rows, (fields >> shift) & 2 ** features.bit_length() - 1)
            if is_mixed:
                flip = (fields >> 8 * (word.itemsize - bits.itemsize)).astype(bits) & bits.limits[0]
                value = (value.bitcast(bits) ^ flip).bitcast(x.dtype)
            elif slots.negated.any():
                value = -value
            at = (fields & 2**shift - 1) + (value >= ops.gather(thresholds, at)).astype(word)
        return ops.expand(at, (x.shape[0], *roots.shape))

    def deeper(_: sizes.Size, at: Value) -> control.Iteration:
        at = descend(at, _UNROLLED_LEVELS // 4)
        inner = ops.gather(ops.constant(slots.node >= 0), at)
        (proceed,) = ops.to_sizes(ops.reduce(inner, "max", range(inner.rank)))
        return control.Iteration([at], proceed=proceed)

    at = descend(ops.constant(roots, word), min(depth, _UNROLLED_LEVELS))
    trips = sizes.ceil_divide(depth - _UNROLLED_LEVELS, _UNROLLED_LEVELS // 4)
    return control.loop(trips, [at], deeper)[0] if depth > _UNROLLED_LEVELS else at


class Votes(NamedTuple):
    """What leaves add to targets, as columns."""

    leaf: Array
    target: Array
    weight: Array


def predict(x: Value, forest: Forest, votes: Votes, targets: int, combine: str) -> Value:
    """[rows, targets]: the add, min or max of the votes of the leaves that each row reaches."""
    require(np.all((votes.target >= 0) & (votes.target < targets)), "a target is out of range")
    neutral = identity(combine, x.dtype)
    ufunc: Any = SCALARS[combine].numpy
    tree_targets = _only_targets(forest, votes)
    # The last root is a leaf with no vote, which evens out the numbers of trees.
    silent = (
        int(
            max(
                ~forest.roots.min(initial=-1),
                ~forest.if_true.min(initial=-1),
                ~forest.if_false.min(initial=-1),
                votes.leaf.max(initial=0),
            )
        )
        + 1
    )
    forest.roots = np.append(forest.roots, ~silent)
    slots, depth = lay_out(forest), int(forest.depths().max())
    leaf_at = np.where(slots.node < 0, ~slots.node, silent)
    if tree_targets is None:
        table = np.full((silent + 1, targets), neutral, x.dtype.storage)
        ufunc.at(table, (votes.leaf, votes.target), votes.weight)
        reached = walk(x, slots, np.arange(len(forest.roots) - 1), depth)
        leaves = ops.gather(ops.constant(leaf_at, I32), reached)
        weights = ops.swap_last(ops.gather(ops.constant(table), leaves))
    else:
        table = np.full(silent + 1, neutral, x.dtype.storage)
        ufunc.at(table, votes.leaf, votes.weight)
        groups = [np.flatnonzero(tree_targets == target) for target in range(targets)]
        roots = np.full((targets, max(1, *map(len, groups))), len(forest.roots) - 1)
        for row, group in zip(roots, groups):
            row[: len(group)] = group
        weights = ops.gather(ops.constant(table[leaf_at]), walk(x, slots, roots, depth))
    total = ops.squeeze(ops.reduce(weights, combine, [2]), [2])
    return total if combine == "add" else ops.where(ops.equal(total, neutral), 0, total)


def _only_targets(forest: Forest, votes: Votes) -> Array | None:
    """The one target that each tree votes for, if none votes for several."""
    nodes, trees = map(np.concatenate, zip(*forest.levels()))
    leaves, trees = ~nodes[nodes < 0], trees[nodes < 0]
    count = max(leaves.max(), votes.leaf.max(initial=0)) + 1
    extremes = []
    for ufunc, start in ((np.minimum, np.iinfo(np.int64).max), (np.maximum, -1)):
        of_leaf, of_tree = np.full(count, start), np.full(len(forest.roots), start)
        ufunc.at(of_leaf, votes.leaf, votes.target)
        ufunc.at(of_tree, trees, of_leaf[leaves])
        extremes.append(of_tree)
    return None if np.any(extremes[0] < extremes[1]) else extremes[1]

"""Seeded random trees of every kind of branch, on inputs that sit on their thresholds."""

import operator

import numpy as np
import pytest
from formats.engines import ML, one_node
from onnx import numpy_helper

EDGES = np.array([-np.inf, -1, -0.0, 0, 1e-45, 0.5, 1, np.inf])
TESTS = [operator.le, operator.lt, operator.ge, operator.gt, operator.eq, operator.ne, np.isin]


def grow(rng, depth, branches, leaves):
    """Whether the new node is a leaf, and its position."""
    if depth == 0 or (depth < 4 and rng.random() < 0.2):
        leaves.append((rng.integers(2), rng.normal()))
        return 1, len(leaves) - 1
    children = [grow(rng, depth - 1, branches, leaves) for _ in range(2)]
    mode = rng.integers(len(TESTS))
    bound = rng.choice(EDGES, rng.integers(1, 5)) if TESTS[mode] is np.isin else rng.choice(EDGES)
    branches.append((rng.integers(3), mode, bound, rng.integers(2), *children))
    return 0, len(branches) - 1


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("aggregate", range(4))
def test_every_row_reaches_the_leaves_that_a_plain_walk_does(engine, aggregate, dtype):
    rng, branches, leaves = np.random.default_rng(aggregate), [], []
    roots = [grow(rng, 4, branches, leaves)[1] for _ in range(5)]
    rows = rng.choice([*EDGES, np.nan, 0.25], (150, 3)).astype(dtype)

    def leaf_of(row, node):
        is_leaf = False
        while not is_leaf:
            feature, mode, bound, nan_is_true, if_true, if_false = branches[node]
            x = row[feature]
            passes = TESTS[mode](x, dtype(bound)) or (nan_is_true and np.isnan(x))
            is_leaf, node = if_true if passes else if_false
        return leaves[node]

    def predict(row, target):
        votes = [weight for to, weight in (leaf_of(row, root) for root in roots) if to == target]
        return [lambda v: sum(v) / len(roots), sum, min, max][aggregate](votes or [0])

    def tensor(numbers, dtype=dtype):
        return numpy_helper.from_array(np.array(numbers, dtype))

    features, modes, bounds, nan_is_true, if_true, if_false = zip(*branches)
    model, feeds = one_node(
        "TreeEnsemble",
        rows,
        domain=ML,
        ml=5,
        free=[0],
        n_targets=2,
        aggregate_function=aggregate,
        tree_roots=roots,
        nodes_featureids=features,
        nodes_modes=tensor(modes, np.uint8),
        nodes_splits=tensor([0 if bound.ndim else bound for bound in bounds]),
        membership_values=tensor([x for bound in bounds if bound.ndim for x in (*bound, np.nan)]),
        nodes_missing_value_tracks_true=nan_is_true,
        nodes_trueleafs=[child[0] for child in if_true],
        nodes_truenodeids=[child[1] for child in if_true],
        nodes_falseleafs=[child[0] for child in if_false],
        nodes_falsenodeids=[child[1] for child in if_false],
        leaf_targetids=[target for target, _ in leaves],
        leaf_weights=tensor([weight for _, weight in leaves]),
    )
    expected = [[predict(row, target) for target in range(2)] for row in rows]
    np.testing.assert_allclose(engine(model)(feeds)[0], expected, atol=1e-6)

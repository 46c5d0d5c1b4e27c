"""-O0, -O3 and NumPy agree on seeded random graphs."""

import pytest

from .cases import check, compiled, interpreted


@pytest.mark.parametrize("seed", range(100))
def test_the_passes_keep_a_graphs_meaning(seed):
    check(seed, interpreted)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(3, 40))]
)
def test_compiled_graphs_agree_with_numpy(seed):
    check(seed, compiled)

"""-O0, -O3 and NumPy agree on seeded random graphs."""

import pytest

from .cases import check, compiled, interpreted

WINOGRAD_ON_INFINITY, MASKED_ROW_OF_NAN_VALUES = 152, 391


def seeds(quick, every):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.long) for n in range(quick, every))]


@pytest.mark.parametrize("seed", seeds(60, 400))
def test_the_passes_keep_a_graphs_meaning(seed):
    check(seed, interpreted)


@pytest.mark.parametrize("seed", [*seeds(2, 30), WINOGRAD_ON_INFINITY, MASKED_ROW_OF_NAN_VALUES])
def test_compiled_graphs_agree_with_numpy(seed):
    check(seed, compiled)

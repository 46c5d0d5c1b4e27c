"""-O0, -O3 and NumPy agree on seeded random graphs."""

import pytest

from .cases import check, compiled, float_case, interpreted, typed_case


def seeds(quick, every):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.long) for n in range(quick, every))]


@pytest.mark.parametrize("seed", seeds(60, 400))
def test_the_passes_keep_a_graphs_meaning(seed):
    check(float_case(seed), interpreted)


@pytest.mark.parametrize("seed", seeds(4, 40))
def test_compiled_graphs_agree_with_numpy(seed):
    check(float_case(seed), compiled)


@pytest.mark.parametrize("seed", seeds(40, 300))
def test_the_passes_keep_exact_results_of_every_type(seed):
    check(typed_case(seed), interpreted)


@pytest.mark.parametrize("seed", seeds(2, 30))
def test_compiled_graphs_give_exact_results_of_every_type(seed):
    check(typed_case(seed), compiled)

import pytest

from .hard_cases import arithmetic, contrib, cost, graphs, ranks
from .model_runs import assert_close, compiled

CASES = [
    case
    for module in (arithmetic, contrib, cost, graphs, ranks)
    for case in module.CASES
    if case not in getattr(module, "PENDING", ())
]


@pytest.mark.parametrize("level", [*(pytest.param(k, marks=pytest.mark.long) for k in range(3)), 3])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_each_hard_case_is_right_at_each_level(case, level):
    model, feeds, expected = case()
    assert_close(compiled(model, opt_level=level)(feeds), expected)

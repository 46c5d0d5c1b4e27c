"""Ranks and sequences that depend on the run, whose copies the GPU targets leave to the host."""

import pytest

from tests.frontend.hard_cases import ranks
from tests.frontend.model_runs import assert_close

pytestmark = pytest.mark.long


@pytest.mark.parametrize("case", ranks.CASES, ids=lambda case: case.__name__)
def test_each_case_is_right_on_a_device(load, case):
    model, feeds, expected = case()
    assert_close(load(model).run(None, feeds), expected)

"""ONNX's node tests, each compiled to an artifact with no sight of its inputs."""

import re

import pytest

from onnxkiln_runtime import OnnxKilnError

from .model_runs import compiled
from .node_cases import CASES, KNOWN_FAILURES, all_cases, check

pytestmark = pytest.mark.long

# Making the cases takes seconds, so tests are parts of the list, and none is made to collect them.
PARTS = 16


def surprise(case):
    known = next((k for k in KNOWN_FAILURES if re.fullmatch(f"test_({k.names})", case.name)), None)
    try:
        check(case, compiled)
    except (AssertionError, OnnxKilnError) as error:
        if known is None or known.refused != isinstance(error, OnnxKilnError):
            return f"{case.name}: {error}"
        return None
    return known and f"{case.name} passes now: take it off the list"


@pytest.mark.parametrize("part", range(PARTS))
def test_each_case_passes_or_fails_as_listed(part):
    cases = all_cases()
    own = cases[part * len(cases) // PARTS : (part + 1) * len(cases) // PARTS]
    assert list(filter(None, map(surprise, own))) == []


def test_the_counts_are_right():
    names = [case.name for case in all_cases()]
    assert len(names) == CASES
    for known in KNOWN_FAILURES:
        assert sum(bool(re.fullmatch(f"test_({known.names})", n)) for n in names) == known.count

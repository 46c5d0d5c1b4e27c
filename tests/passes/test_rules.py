"""Each rule on a program that it must rewrite, and on a near miss that it must not."""

import pytest

from onnxkiln_passes import manager, rewrite
from onnxkiln_passes.ir.parse import parse_function
from onnxkiln_passes.ir.text import print_function
from onnxkiln_passes.ir.verify import verify
from onnxkiln_passes.precision import quantized

from .programs import assert_same_results, read_cases

CASES = list(read_cases())
PASSES = {step.name: step.run for step in manager.PASSES}

pytestmark = pytest.mark.filterwarnings("error::onnxkiln_passes.rewrite.EndlessRewrite")


@pytest.fixture
def applied(monkeypatch):
    """For each rule that a pass was given, whether it applied."""
    seen = {}

    def watched(rule):
        def apply(node):
            result = rule.apply(node)
            seen[rule.name] |= result is not None
            return result

        seen.setdefault(rule.name, False)
        return rewrite.Rule(rule.name, rule.kinds, apply)

    def watching(function, rules):
        return rewrite.rewrite(function, map(watched, rules))

    monkeypatch.setattr(manager, "rewrite", watching)
    return seen


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.rule}: {case.why}")
def test_a_pass_gives_the_expected_program_and_keeps_the_results(case, applied, monkeypatch):
    monkeypatch.setattr(quantized, "rewrite", manager.rewrite)
    function = parse_function(case.before)
    PASSES[case.pass_name](function)
    verify(function)
    assert print_function(function) == print_function(parse_function(case.after))
    assert applied.get(case.rule, case.after != case.before) == case.applies
    assert assert_same_results(case.before, function) or "fails" in case.why


def test_every_rule_has_a_case_and_a_near_miss(applied):
    manager.run_passes(parse_function("func main() {\nreturn\n}"), level=3)
    del applied["observe"]  # It only watches.
    wanted = {(rule, applies) for rule in applied for applies in (True, False)}
    assert wanted - {(case.rule, case.applies) for case in CASES} == set()

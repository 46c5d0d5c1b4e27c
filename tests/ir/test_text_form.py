"""Programs print and parse, and the parser and verifier refuse what is ill-formed."""

import random
import re

import numpy as np
import pytest

from onnxkiln_passes.ir import parse
from onnxkiln_passes.ir.errors import IRError
from onnxkiln_passes.ir.interpret import interpret
from onnxkiln_passes.ir.parse import parse_function
from onnxkiln_passes.ir.text import print_function

PROGRAM = r"""signed z1
weights %w0: f32[8, 8]
func main(%0: f32[n, 8], %1: i64[]) {
  bind_dim(%1, defines=[z1])
  check(condition=min(1, n), message="\"%0\" # is {0}\n\ud83d\ude00", values=[n, z1])
  %2: f32[n, 8] = matmul(%0, %w0)
  %3: f32[n, 8] = max(%2, f32[8](0.1, -0.0, -inf, 1e-45, 3.4028235e+38, 2.0, 3.0, 4.0))
  %4: f32[d1, 8], %5: i64[d3, 2] = loop(%3, count=d3, counter=d2, defines=[d2, d1, d3], proceed=max(0, -1*d2 + 1), trips=z1)
    region(%6: f32[d1, 8]) {
      %7: f32[2*d1, 8] = concat(%6, %6, axis=0)
      return %7, i64[2](d2, floordiv(d1, 3))
    }
  %8: f32[d4] = if(condition=min(1, floordiv(n, 2)), defines=[d4])
    region() {
      return f32[2](nan, bits(4290772993))
    }
    region() {
      %9: f32[d5] = host(%1, config="{}", defines=[d5], name="count")
      return %9
    }
  %10: bf16[n, 8] = cast(%3, to=bf16)
  return %4, %5, %8, %10, f32[100](0.5)
}
"""  # noqa: E501


def test_a_program_prints_as_it_was_read():
    assert print_function(parse_function(PROGRAM)) == PROGRAM


@pytest.mark.parametrize(
    ("rows", "trips", "doubled", "stack", "chosen"),
    [(1, 9, 4, [[0, 0], [1, 0]], 9), (3, 1, 6, [[0, 1]], 2), (3, -1, 3, [], 2)],
)
def test_the_interpreter_runs_control_flow(rows, trips, doubled, stack, chosen):
    arrays = [np.ones((rows, 8), "f"), np.array(trips)]
    host = lambda name, operands, config: [np.zeros(operands[0], "f")]
    results = interpret(parse_function(PROGRAM), arrays, host)
    assert (len(results[0]), results[1].tolist(), len(results[2])) == (doubled, stack, chosen)


def test_a_failed_check_is_an_error_with_its_message():
    with pytest.raises(IRError, match="# is 0"):
        interpret(parse_function(PROGRAM), [np.ones((0, 8), "f"), np.array(1)])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("matmul(%0", "matmul(%3", "line 6: %3 is not defined"),
        ("matmul(", "multiply(", "line 6: there is no op multiply"),
        ("%2: f32[n, 8]", "%2: f32[n, 7]", r"matmul: the result is f32\[n, 8\]"),
        ("%3: f32", "%2: f32", "line 7: a value is defined twice"),
        ("return %4,", "return %7,", "an operand is not defined here"),
        ("  bind_dim(%1, defines=[z1])\n", "", "z1 is not defined here"),
        ("f32[100](0.5)", "i64[](d5)", "d5 is not defined here"),
        ("defines=[d5]", "defines=[n]", "a symbol is defined twice"),
        ("return %9", "return %1", "a branch's results do not fit"),
        ("count=d3, ", "", "an attribute is missing"),
        ("axis=0", "axes=0", "cannot take its operands or attributes"),
        ("f32[100](0.5)\n}", "f32[100](0.5)", "expected `}`"),
        ("f32[8, 8]", "f32[99999, 99999]", f"at most {parse.MOST_WEIGHTS} elements"),
        ("trips=z1", "trips=" + "*".join(f"(a{k} + 1)" for k in range(40)), "at most 256 terms"),
        ("trips=z1", "trips=" + "-" * 100_000 + "1", "line 8"),
        ("trips=z1", "trips=" + "1" * parse.LONGEST_LINE, "a line has at most"),
        ("trips=z1", "trips=__import__('os')", "expected a size"),
    ],
    ids=lambda text: text[:24],
)
def test_a_fault_is_named(old, new, cause):
    assert old in PROGRAM
    with pytest.raises(IRError, match=cause):
        parse_function(PROGRAM.replace(old, new, 1))


def test_regions_nest_only_so_deep():
    with pytest.raises(IRError, match="nest at most"):
        parse_function("func main() {\n" + "fused()\nregion() {\n" * 5000)


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore:overflow encountered")
@pytest.mark.parametrize("seed", range(10))
def test_a_mutated_program_is_refused_or_prints_and_parses_again(seed):
    rng, tokens = random.Random(seed), re.findall(r"\w+|\s+|.", PROGRAM)
    for _ in range(150):
        mutated = list(tokens)
        for _ in range(rng.randint(1, 3)):
            place = rng.randrange(len(mutated))
            mutated[place : place + rng.choice([0, 1, 1, 1, 5])] = rng.sample(
                tokens, rng.randint(0, 1)
            )
        try:
            text = print_function(parse_function("".join(mutated)))
        except IRError:
            continue
        assert print_function(parse_function(text)) == text

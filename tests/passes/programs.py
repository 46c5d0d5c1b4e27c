"""Programs as text, and whether two of them compute the same."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxkiln_passes.ir.errors import IRError
from onnxkiln_passes.ir.interpret import interpret
from onnxkiln_passes.ir.parse import parse_function
from onnxkiln_passes.ir.term import free_symbols, substitute

FOLDER = Path(__file__).parent / "cases"


@dataclass(frozen=True)
class Case:
    """A section of `cases/PASS.ir`: `== RULE: why` or `!= RULE: why` (a near miss), a program,
    and, if the pass changes it, `-- becomes` and the new program."""

    pass_name: str
    rule: str
    applies: bool
    why: str
    before: str
    after: str


def read_cases():
    for path in sorted(FOLDER.glob("*.ir")):
        parts = re.split(r"^([=!])= (\w+): (.*)\n", path.read_text(), flags=re.MULTILINE)[1:]
        for sign, rule, why, text in zip(*[iter(parts)] * 4):
            before, _, after = text.partition("-- becomes\n")
            yield Case(path.stem.split(".")[0], rule, sign == "=", why, before, after or before)


def random_inputs(function, rng, size):
    """Each symbol is `size`, or one more. Floats include NaN and infinities if `size` is 2."""
    shapes = tuple(x.shape for x in function.body.params)
    symbols = sorted(free_symbols(shapes), key=str)
    sizes = {symbol: size + int(rng.integers(2)) * (size > 2) for symbol in symbols}
    arrays = []
    for x, shape in zip(function.body.params, substitute(shapes, sizes)):
        array = np.array(rng.normal(size=shape) if x.dtype.is_float else rng.integers(0, 2, shape))
        if x.dtype.is_float and size == 2 and array.size > 3:
            array.flat[:3] = np.nan, np.inf, -0.0
        arrays.append(array.astype(x.dtype.storage))
    return arrays


def assert_same_results(text, optimised):
    """At several sizes. Where the program fails, so must the optimised one."""
    original, rng, runs = parse_function(text), np.random.default_rng(0), 0
    for size in (0, 1, 2, 5):
        arrays = random_inputs(original, rng, size)
        try:
            expected = interpret(original, arrays)
        except IRError:
            with np.testing.assert_raises(IRError):
                interpret(optimised, arrays)
            continue
        runs += 1
        for actual, right in zip(interpret(optimised, arrays), expected, strict=True):
            scale = np.abs(right[np.isfinite(right)].astype(float)).max(initial=1)
            np.testing.assert_allclose(actual, right, 0, 2e-6 * scale, strict=True)
    return runs

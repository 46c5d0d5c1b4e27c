"""Random graphs, and whether -O0, -O3 and NumPy agree on them.

python -m tests.random_graphs.cases [--seconds N] [--first SEED] [--typed] [--interpret] [--show]
"""

import argparse
import itertools
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
import onnx

import onnxkiln
from onnxkiln.frontend import import_model
from onnxkiln_passes.ir.interpret import interpret
from onnxkiln_passes.ir.verify import verify
from onnxkiln_passes.manager import run_passes
from onnxkiln_passes.rewrite import EndlessRewrite

from . import basic, layers, typed
from .graph import Graph, stored

TOLERANCE = (
    2e-4  # Of the largest finite value in an output, or of one, where there are no outliers.
)
NOISY_PAIRS = 6


def float_case(seed):
    """A model, its feeds, its right outputs, and how far each of their elements may be off."""
    g = Graph(seed)
    special = g.pick(layers.IMAGE_STEPS, layers.SEQUENCE_STEPS, ())
    steps = basic.STEPS + special * 2 + layers.IMAGE_STEPS[:1] + layers.SEQUENCE_STEPS[:1]
    if special is layers.IMAGE_STEPS and g.chance(0.4):  # Wide enough for Winograd.
        g.tensors.append(g.input([1, g.pick(16, 33), *g.pick([300], [16, 19])]))
        g.attempt(layers.conv, g.tensors[0])
    else:
        g.tensors.append(g.input(_shape(g, g.pick(3, 4, 4, 4, 5) if special else g.below(5))))
    model, feeds, outputs = _grown(g, steps)
    copies = [_noisy_copy(seed, g, k, sign) for k in range(NOISY_PAIRS) for sign in (1, -1)]
    allowed = [_allowance(g, x, copies) for x in outputs]
    return model, feeds, [x.value for x in outputs], allowed


def _noisy_copy(seed, g, number, sign):
    rng = np.random.default_rng([seed, number])
    copy = Graph(seed, g, lambda shape: sign * rng.uniform(-1, 1, shape))
    copy.repeat_original()
    return copy


@np.errstate(invalid="ignore")
def _allowance(g, x, copies):
    position = g.tensors.index(x)
    moves = np.max([abs(copy.tensors[position].value - x.value) for copy in copies], axis=0)
    most = np.inf if g.outliers else TOLERANCE * abs(x.value[np.isfinite(x.value)]).max(initial=1)
    # An infinity times a factor so small that noise turns its sign may just as well be NaN.
    unsettled = np.any([copy.tensors[position].value != x.value for copy in copies], axis=0)
    return np.where(np.isinf(x.value), np.where(unsettled, np.inf, 0), np.fmin(2 * moves, most))


def typed_case(seed):
    g = Graph(seed)
    g.outliers = False
    g.tensors.append(g.feed(typed.numbers(g, _shape(g, g.below(5)), g.pick(*typed.TYPES))))
    model, feeds, outputs = _grown(g, typed.STEPS)
    return model, feeds, [x.value for x in outputs], [None] * len(outputs)


def _shape(g, rank):
    shape = [g.size() for _ in range(rank)]
    while np.prod(shape) > 3000:
        shape[np.argmax(shape)] //= 2
    return shape


def _grown(g, steps):
    length = 3 + g.below(10)
    while len(g.tensors) <= length:
        g.attempt(g.pick(*steps), g.tensors[-1] if g.chance(0.8) else g.pick(*g.tensors))
    outputs = list(dict.fromkeys([g.tensors[-1], *(x for x in g.tensors[1:] if g.chance(0.12))]))
    feeds = {x.name: stored(x.value) for x, _ in g.inputs}
    return g.model(outputs), feeds, outputs


def interpreted(model, feeds, level):
    imported = import_model(model)
    run_passes(imported.function, level=level, after=lambda _, function: verify(function))
    return interpret(imported.function, [feeds[port.name] for port in imported.inputs])


def compiled(model, feeds, level):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.kiln")
        onnxkiln.compile(model, path, opt_level=level)
        return onnxkiln.InferenceSession(path).run(None, feeds)


def check(case, engine):
    model, feeds, expected, allowances = case
    for level in (0, 3):
        with warnings.catch_warnings(action="error", category=EndlessRewrite):
            outputs = engine(model, feeds, level)
        for actual, right, allowed in zip(outputs, expected, allowances, strict=True):
            if allowed is not None:
                assert (actual.dtype, actual.shape) == (np.float32, right.shape)
                with np.errstate(invalid="ignore"):
                    near = (
                        np.isfinite(actual) & np.isfinite(right) & (abs(actual - right) <= allowed)
                    )
                near |= np.isinf(right) & np.isinf(allowed) & np.isnan(actual)
                actual = np.where(near, stored(right), actual)
            np.testing.assert_array_equal(actual, stored(right), f"-O{level}", strict=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--typed", action="store_true", help="use integers, bools and float16")
    parser.add_argument("--interpret", action="store_true", help="test the passes alone, faster")
    parser.add_argument("--show", action="store_true", help="print each failing model")
    options = parser.parse_args()
    failures, deadline = 0, time.monotonic() + options.seconds
    for count, seed in enumerate(itertools.count(options.first), 1):
        print(f"Seed {seed}", end="\r", file=sys.stderr)  # In case the process dies.
        case = (typed_case if options.typed else float_case)(seed)
        try:
            check(case, interpreted if options.interpret else compiled)
        except Exception:
            failures += 1
            shown = onnx.printer.to_text(case[0]) if options.show else ""
            print(
                f"Seed {seed} fails.", shown, traceback.format_exc(limit=-3), sep="\n", flush=True
            )
        if time.monotonic() > deadline:
            print(f"{failures} of {count} graphs failed.")
            return bool(failures)


if __name__ == "__main__":
    sys.exit(main())

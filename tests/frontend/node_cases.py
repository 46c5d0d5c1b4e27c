"""ONNX's node tests. `python -m tests.frontend.node_cases REGEX [--compile]` runs some of them."""

import argparse
import re
import warnings
from functools import cache, partial
from typing import NamedTuple

import onnx

from .model_runs import assert_close, compiled, interpreted

CASES = 2228


class Failure(NamedTuple):
    names: str  # A regular expression, without `test_`.
    count: int
    refused: bool  # Otherwise it runs, and its values differ.
    reason: str


KNOWN_FAILURES = [
    Failure(
        "(adagrad|adam|momentum)(_multiple)?|nesterov_momentum", 7, True, "Training operators."
    ),
    Failure("image_decoder_.*", 9, True, "ImageDecoder."),
    Failure("identity_sequence", 1, True, "A sequence input with no declared rank holds vectors."),
    Failure(
        "bernoulli.*|training_dropout(_default)?(_mask)?",
        10,
        False,
        "They expect NumPy's own random numbers.",
    ),
    Failure(
        "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
        1,
        False,
        "It counts what `ceil_mode` adds beyond the padding. PyTorch and ONNX Runtime do not.",
    ),
    Failure(
        "dft_inverse(_opset19)?",
        2,
        False,
        "They expect the rounding error of NumPy's float32 FFT, 2e-7, where the answer is 0.",
    ),
]


@cache
def all_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def _plain(value):
    if isinstance(value, list):
        return list(map(_plain, value))
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def check(case, engine):
    run = engine(case.model)
    for inputs, outputs in case.data_sets:
        feeds = {port.name: _plain(value) for port, value in zip(case.model.graph.input, inputs)}
        for actual, expected in zip(run(feeds), _plain(list(outputs)), strict=True):
            # As ONNX's own runner, which allows bfloat16 two units in the last place.
            coarse = getattr(expected, "dtype", None) == "bfloat16"
            assert_close(actual, expected, max(case.rtol, 2**-6 * coarse), case.atol)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("pattern")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("-O", type=int, dest="level")
    arguments = parser.parse_args()
    options = {} if arguments.level is None else {"opt_level": arguments.level}
    engine = partial(compiled if arguments.compile else interpreted, **options)
    cases, failed = [case for case in all_cases() if re.search(arguments.pattern, case.name)], 0
    for case in cases:
        try:
            check(case, engine)
        except Exception as error:
            failed += 1
            print(case.name, type(error).__name__, " ".join(str(error).split())[:300], flush=True)
    print(f"{len(cases) - failed} of {len(cases)} pass")


if __name__ == "__main__":
    main()

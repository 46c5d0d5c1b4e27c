"""Operators with random attributes, and with sizes and operands fixed or free."""

import numpy as np
import pytest

from .model_runs import assert_close, compiled, interpreted, reference
from .operator_draws import DRAWS


def check(kind, seed, engine):
    rng = np.random.default_rng(seed)
    draw = DRAWS[kind](rng)
    model, feeds = draw.model(rng)
    try:
        assert_close(engine(model)(feeds), reference(model)(feeds), atol=1e-4)
    except Exception as error:
        error.add_note(f"seed {seed}: {draw.op_type} {draw.attributes}")
        raise


@pytest.mark.parametrize("kind", DRAWS)
def test_the_imported_program_matches_onnx_runtime(kind):
    for seed in range(12):
        check(kind, seed, interpreted)


@pytest.mark.long
@pytest.mark.parametrize("kind", DRAWS)
def test_the_compiled_program_matches_onnx_runtime(kind):
    for seed in range(100, 115):
        check(kind, seed, compiled)

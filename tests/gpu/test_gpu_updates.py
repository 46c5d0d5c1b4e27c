"""Scatters and recurrent states on a device, where no result takes over an operand's memory."""

import numpy as np
import pytest

import onnxkiln
from tests.codegen import test_caches as caches
from tests.codegen import test_several_results as recurrent
from tests.codegen import test_ties as ties
from tests.frontend.model_runs import assert_close, normal, parse, reference

from .gpu_models import cpu_steps

pytestmark = pytest.mark.long


@pytest.mark.parametrize("name", ["a chain", "a branch in a loop", "a value that dies"])
def test_scatters_are_right(load, name):
    model = ties.model_of(*ties.CASES[name][:2])
    assert_close(load(model).run(None, ties.FEEDS), reference(model)(ties.FEEDS))


@pytest.mark.parametrize("kind", ["float", "float16"])
@pytest.mark.parametrize("count", [5, 2000])
def test_a_scatter_gives_an_output_on_either_side(load, kind, count):
    model = parse(
        f"""g ({kind}[2001] x, int64[{count}] i, {kind}[{count}] u) => ({kind}[2001] y) {{
            a = Abs(x) b = ScatterElements(a, i, u) y = ScatterElements(b, first, zero)
        }}""",
        first=[0],
        zero=np.zeros(1, dtype := {"float": "float32"}.get(kind, kind)),
    )
    feeds = {"x": normal(2001).astype(dtype), "u": normal(count).astype(dtype)}
    feeds["i"] = np.arange(count)[::-1].copy()
    session = load(model)
    assert count == 5 or cpu_steps(session)
    assert_close(session.run(None, feeds), reference(model)(feeds))


def test_an_lstm_is_right(load):
    model = recurrent.LAYERS["both directions"]()
    feeds = {"x": normal(4, 3, 5), "n": np.ones(3, np.int32), "start": normal(2, 3, 192)}
    assert_close(load(model).run(None, feeds), reference(model)(feeds))


@pytest.mark.parametrize("text", [caches.GROUPED, caches.SCATTERED], ids=["grouped", "scattered"])
def test_a_cache_is_right_whether_or_not_it_is_shared(load, text):
    model, feeds = caches.model_of(text), caches.step_feeds(text, [20, 20], 1, 20)
    session, expected = load(model), reference(model)(feeds)
    assert_close(session.run(None, feeds), expected)
    assert_close(caches.run_bound(onnxkiln, session, feeds, caches.SHARED), expected)

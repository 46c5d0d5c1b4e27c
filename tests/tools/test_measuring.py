import math
import time
from pathlib import Path

import numpy as np
import pytest
from command_line import DIGITS, IMAGES
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from onnxkiln.difference import relative_error
from onnxkiln.tools.measure.compare import compare
from onnxkiln.tools.measure.engine import Engine, EngineError

VECTORS = arrays(np.float64, 5, elements=st.floats(0.01, 100))


@settings(max_examples=50, derandomize=True, deadline=None)
@given(VECTORS, VECTORS, st.sampled_from([1e-200, 1, 1e200]))
def test_the_error_is_the_ratio_of_norms_at_any_scale(actual, expected, scale):
    wanted = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert relative_error([actual * scale], [expected * scale]) == pytest.approx(wanted, abs=1e-12)


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        (np.float32([np.nan, np.inf, 2]), np.float32([np.nan, np.inf, 1]), 1),
        (np.float32([np.nan]), np.float32([1]), math.inf),
        (np.float32([1]), np.float32([np.nan]), math.inf),
        (np.float32([np.inf]), np.float32([-np.inf]), math.inf),
        (np.float32([3, 4]), np.float32([0, 0]), 5),
        (np.float32([]), np.float32([]), 0),
        (np.float32([1]), np.float32([[1]]), math.inf),
        (np.float32([1]), np.float64([1]), math.inf),
        (np.uint8([1]), np.uint8([2]), 0.5),
        (np.array(["a"], object), np.array(["a"]), 0),
        (np.array(["a"], object), np.array(["b"], object), math.inf),
        ([{"b": 4.0, "a": 0.0}], [{"a": 0.0, "b": 2.0}], 1),
        ([{"a": 1.0}], [{"b": 1.0}], math.inf),
        ([np.float32(1)], [], math.inf),
        (None, None, 0),
        (None, np.float32(1), math.inf),
    ],
)
def test_errors_of_awkward_values(actual, expected, error):
    assert relative_error(actual, expected) == error


def test_an_engine_is_paused_between_calls_and_ends_with_its_block():
    with Engine("onnxruntime", 1) as engine:
        engine.open(DIGITS, dict(np.load(IMAGES)))
        status = Path(f"/proc/{engine._process.pid}/status")
        for _ in range(500):
            if "stopped" in status.read_text():
                break
            time.sleep(0.01)
        assert "stopped" in status.read_text()
        assert engine.sample(0)
        engine._process.kill()
        with pytest.raises(EngineError, match="ended with status -9"):
            engine.sample(0)
    assert not status.exists()


def test_a_comparison_goes_on_without_an_engine_that_fails(tmp_path):
    images = np.load(IMAGES)["images"]
    cases = {"one": {"images": images[:1]}, "three": {"images": images[:3]}}
    models = {"onnxkiln": tmp_path / "missing.kiln", "onnxruntime": DIGITS}
    results = compare(models, cases, threads=1, seconds=0, reference=DIGITS)
    assert "missing.kiln" in results["onnxkiln"].failure
    peer = results["onnxruntime"]
    assert peer.error == {"one": 0, "three": 0}
    assert peer.latency["three"].runs == 6 and peer.peak_memory > 10**7

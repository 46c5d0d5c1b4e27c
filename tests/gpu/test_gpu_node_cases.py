"""ONNX's node tests on WebGPU. `python -m tests.gpu.test_gpu_node_cases` runs them all."""

import re
import tempfile
from collections import Counter
from pathlib import Path

import pytest

import onnxkiln
from onnxkiln_runtime import InferenceSession, OnnxKilnError
from tests.frontend.node_cases import KNOWN_FAILURES, all_cases, check

from .gpu_models import cpu_steps, schedules

SAMPLED = 10  # The test takes one case in so many.
ON_GPU, WRONG = "pass with every kernel on the GPU", "wrong"


def outcome(case):
    sessions = []

    def engine(model):
        with tempfile.TemporaryDirectory() as folder:
            path = onnxkiln.compile(model, Path(folder, "model.kiln"), target="webgpu").path
            sessions.append(InferenceSession(path))
        return lambda feeds: sessions[0].run(None, feeds)

    if any(re.fullmatch(f"test_({known.names})", case.name) for known in KNOWN_FAILURES):
        return "fail on the CPU too, as listed"
    try:
        check(case, engine)
    except OnnxKilnError:
        return "are refused"
    except AssertionError:
        return WRONG
    if cpu_steps(sessions[0]):
        return "pass with a CPU step"
    return ON_GPU if schedules(sessions[0]) else "pass with no kernel"


@pytest.mark.long
def test_most_cases_run_on_the_gpu_and_none_is_wrong():
    outcomes = {case.name: outcome(case) for case in all_cases()[::SAMPLED]}
    assert [name for name, found in outcomes.items() if found == WRONG] == []
    assert Counter(outcomes.values())[ON_GPU] >= 0.65 * len(outcomes)


if __name__ == "__main__":
    counts = Counter()
    for case in all_cases():
        counts[found := outcome(case)] += 1
        if found in (WRONG, "are refused"):
            print(case.name, found, flush=True)
    print(*(f"{count} {found}" for found, count in counts.most_common()), sep="\n")

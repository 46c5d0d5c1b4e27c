"""Every model of both zoos, compiled once with its sizes free, against ONNX Runtime."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from benchmarks.zoo import HELDOUT_FOLDER, MAIN_FOLDER, heldout, main
from onnxkiln.measure.difference import relative_error

from .model_runs import compiled, reference

ROOT = Path(__file__).parents[2]

# The relative L2 error that is allowed, where it is not 1e-4.
TOLERANCES = {
    "piper": 1e-3,
    "electra-fp16": 5e-3,  # ONNX Runtime rounds more intermediate values to float16.
}


def built(name):
    folder = (MAIN_FOLDER if name in main.MODELS else HELDOUT_FOLDER) / name
    if not folder.exists():
        needs = ["--with-requirements", "benchmarks/zoo/requirements.txt"]
        build = ["python", "-m", "benchmarks.zoo", name, *["--heldout"] * (name in heldout.MODELS)]
        subprocess.run(
            ["uv", "run", "--isolated", "--no-project", *needs, *build], cwd=ROOT, check=True
        )
    return folder


@pytest.mark.long
@pytest.mark.parametrize("name", [*main.MODELS, *heldout.MODELS])
def test_every_case_matches(name):
    folder = built(name)
    ours, theirs = compiled(folder / "model.onnx"), reference(folder / "model.onnx")
    cases = {path.stem: dict(np.load(path)) for path in sorted(folder.glob("*.npz"))}
    errors = {case: relative_error(ours(feeds), theirs(feeds)) for case, feeds in cases.items()}
    assert max(errors.values()) <= TOLERANCES.get(name, 1e-4), errors

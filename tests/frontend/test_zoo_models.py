"""Every model of both zoos, compiled once with its sizes free, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

from benchmarks.rounding import compare_layers
from benchmarks.zoo import HELDOUT_FOLDER, MAIN_FOLDER, heldout, main
from onnxkiln.measure.difference import relative_error

from .model_runs import compiled, reference

pytestmark = pytest.mark.long

QUANTISED = ["minilm-int8", "resnet50-qdq"]

# The relative L2 error that is allowed, where it is not 1e-4.
TOLERANCES = {
    "piper": 1e-3,
    "electra-fp16": 1e-3,  # ONNX Runtime rounds more intermediate values to float16.
}


def built(name):
    folder = (MAIN_FOLDER if name in main.MODELS else HELDOUT_FOLDER) / name
    assert folder.exists(), "build the zoos first, as benchmarks/README.md describes"
    return folder


def cases_in(folder):
    return {path.stem: dict(np.load(path)) for path in sorted(folder.glob("*.npz"))}


@pytest.mark.parametrize("name", QUANTISED)
def test_a_quantised_model_differs_by_rounding_alone(name):
    folder = built(name)
    feeds, *_ = cases_in(folder).values()
    layers = compare_layers(onnx.load(folder / "model.onnx"), feeds)
    assert layers and [layer for layer in layers if not layer.is_rounding] == []


@pytest.mark.parametrize("name", [n for n in (*main.MODELS, *heldout.MODELS) if n not in QUANTISED])
def test_every_case_matches(name):
    folder = built(name)
    ours, theirs = compiled(folder / "model.onnx"), reference(folder / "model.onnx")
    cases = cases_in(folder)
    errors = {case: relative_error(ours(feeds), theirs(feeds)) for case, feeds in cases.items()}
    assert max(errors.values()) <= TOLERANCES.get(name, 1e-4), errors

"""Every model of both zoos, compiled once with its sizes free, against ONNX Runtime."""

from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxkiln
from benchmarks.rounding import compare_layers
from benchmarks.zoo import MAIN_FOLDER, SECOND_FOLDER, main, second
from onnxkiln.difference import relative_error

from .model_runs import reference

pytestmark = pytest.mark.long

QUANTISED = ["minilm-int8", "resnet50-qdq"]

# The relative L2 error that is allowed, where it is not 1e-4.
TOLERANCES = {
    "piper": 1e-3,
    "electra-fp16": 1e-3,  # ONNX Runtime rounds more intermediate values to float16.
}


def built(name):
    folder = (MAIN_FOLDER if name in main.MODELS else SECOND_FOLDER) / name
    assert folder.exists(), "build the zoos first, as benchmarks/README.md describes"
    return folder


def compiled(path):
    """Through the cache, so that all tests and workers share one compile of each model."""
    return partial(onnxkiln.InferenceSession(path).run, None)


def cases_in(folder):
    return {path.stem: dict(np.load(path)) for path in sorted(folder.glob("*.npz"))}


def variations(x, rng):
    """Twenty inputs of the shape of `x`: silent, steady, faint, loud, spiky and half empty."""
    shuffled = [rng.permutation(x.ravel()).reshape(x.shape) for _ in range(12)]
    tail = np.arange(x.shape[-1]) >= x.shape[-1] // 2
    steady = [np.full_like(x, value) for value in (0, x.max(), x.min())]
    common = [*steady, x * tail, x * ~tail, x[..., ::-1], np.sort(x), np.roll(x, 1)]
    if x.dtype.kind != "f":
        return [*common, *shuffled]
    scaled = [x * factor for factor in (1e-30, 1e-6, 1e-3, -1, 30, 255)]
    spiky = [np.where(rng.random(x.shape) < 0.01, fill, x) for fill in (300, -9999)]
    return [*common, *scaled, *spiky, np.sign(x), np.rint(x), *shuffled[:2]]


def assert_finite_where_expected(ours, theirs, label):
    for actual, expected in zip(ours, theirs, strict=True):
        if isinstance(expected, np.ndarray) and expected.dtype.kind == "f":
            finite = np.isfinite(expected)
            # A size that depends on data, such as a duration, may round the other way.
            checked = finite if actual.shape == expected.shape else finite.all()
            assert np.isfinite(actual[checked]).all(), label


@pytest.mark.parametrize("name", [*main.MODELS, *second.MODELS])
def test_varied_inputs_give_finite_outputs_wherever_onnx_runtime_does(name):
    folder, rng = built(name), np.random.default_rng(0)
    ours, theirs = compiled(folder / "model.onnx"), reference(folder / "model.onnx")
    feeds = min(cases_in(folder).values(), key=lambda case: sum(x.size for x in case.values()))
    varied = {key: variations(x, rng) for key, x in feeds.items() if x.size > 4}
    for k in range(20):
        case = feeds | {key: np.array(xs[k], feeds[key].dtype) for key, xs in varied.items()}
        assert_finite_where_expected(ours(case), theirs(case), f"variation {k}")


def test_kokoro_gives_a_finite_waveform_of_the_right_length():
    """Its vocoder takes the phase of a spectrum, and is too chaotic to compare sample by sample."""
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    ours, theirs, rng = compiled(path), reference(path), np.random.default_rng(0)
    for k in range(20):
        feeds = {
            "input_ids": np.array([[0, *rng.integers(1, 170, 1 + k // 2), 0]]),
            "style": np.float32(rng.normal(size=(1, 256)) * rng.choice([0, 0.05, 0.15])),
            "speed": np.float32([rng.uniform(0.9, 2)]),
        }
        (actual,), (expected,) = ours(feeds), theirs(feeds)
        assert actual.shape == expected.shape and np.isfinite(actual).all()


@pytest.mark.parametrize("name", QUANTISED)
def test_a_quantised_model_differs_by_rounding_alone(name):
    folder = built(name)
    feeds, *_ = cases_in(folder).values()
    layers = compare_layers(onnx.load(folder / "model.onnx"), feeds)
    assert layers and [layer for layer in layers if not layer.is_rounding] == []


@pytest.mark.parametrize(
    ("name", "source"), [("minilm-int8", "minilm"), ("resnet50-qdq", "resnet50")]
)
def test_a_whole_quantised_model_is_as_near_its_float_model_as_onnx_runtimes(name, source):
    path = built(name) / "model.onnx"
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    ours, theirs = compiled(path), onnxruntime.InferenceSession(path, options)
    exact = reference(built(source) / "model.onnx")
    for feeds in cases_in(path.parent).values():
        right = exact(feeds)
        assert relative_error(ours(feeds), right) < 1.15 * relative_error(
            theirs.run(None, feeds), right
        )


@pytest.mark.parametrize("name", [n for n in (*main.MODELS, *second.MODELS) if n not in QUANTISED])
def test_every_case_matches(name):
    folder = built(name)
    ours, theirs = compiled(folder / "model.onnx"), reference(folder / "model.onnx")
    cases = cases_in(folder)
    errors = {case: relative_error(ours(feeds), theirs(feeds)) for case, feeds in cases.items()}
    assert max(errors.values()) <= TOLERANCES.get(name, 1e-4), errors

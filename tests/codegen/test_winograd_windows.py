"""Under Winograd too, a convolution's output depends only on its own window."""

import numpy as np
import pytest

import onnxkiln
from tests.frontend.model_runs import normal, parse, reference

# Channels, sides, kernel, stride and dilation.
LAYERS = [
    (32, (24, 27), (3, 3), 1, 1),
    (40, (200,), (7,), 1, 1),
    *(
        pytest.param(layer, marks=pytest.mark.long)
        for layer in [
            (64, (300,), (11,), 1, 3),
            (64, (500,), (5,), 2, 1),
            (33, (30, 31), (3, 3), 1, 2),
            (32, (40, 41), (5, 5), 1, 1),
            (4, (90, 91), (7, 7), 2, 1),
            (64, (40, 41), (1, 7), 1, 1),
            (32, (12, 13, 14), (3, 3, 3), 1, 1),
        ]
    ),
]


def convolution(shape, w, stride=1, dilation=1):
    rank, pads = w.ndim - 2, [k // 2 * dilation for k in w.shape[2:] * 2]
    attributes = f"pads = {pads}, strides = {[stride] * rank}, dilations = {[dilation] * rank}"
    return parse(f"g (float{list(shape)} x) => (y) {{ y = Conv<{attributes}>(x, w) }}", w=w)


def load(model, folder, **options):
    onnxkiln.compile(model, folder / "conv.kiln", **options)
    session = onnxkiln.InferenceSession(folder / "conv.kiln")
    return session, [step.schedule for step in session.manifest.steps]


def uneven_inputs(shape, rng):
    for fill in (0, 300, -9999, 1e9, 1e20, 1e35, np.inf, np.nan):
        pixels, region = normal(*shape), normal(*shape)
        pixels.flat[rng.choice(pixels.size, 12)] = fill
        region[(..., *(slice(n // 3, n * 3 // 4) for n in shape[2:]))] = fill
        yield from (pixels, region)
    yield normal(*shape) * np.geomspace(1e-25, 1e25, shape[-1], dtype="f4")


@pytest.mark.parametrize("cpu", [None, pytest.param("x86-64-v3", marks=pytest.mark.long)])
@pytest.mark.parametrize("layer", LAYERS, ids=str)
@np.errstate(all="ignore")
def test_an_outputs_error_is_in_proportion_to_its_own_window(layer, cpu, tmp_path):
    channels, sides, kernel, *steps = layer
    shape, w = (2, channels, *sides), normal(70, channels, *kernel)
    model = convolution(shape, w, *steps)
    session, schedules = load(model, tmp_path, cpu=cpu)
    assert "winograd" in schedules
    direct, squared = reference(model), reference(convolution(shape, np.ones_like(w[:1]), *steps))
    for x in uneven_inputs(shape, np.random.default_rng(0)):
        (y,), (expected,) = session.run(None, {"x": x}), direct({"x": x})
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(y[~finite], expected[~finite])
        allowed = 2e-5 * squared({"x": abs(x)})[0]
        assert (abs(y - expected) <= allowed)[finite].all()


def masked(w):
    w[:, :, 2:] = 0
    return w


@pytest.mark.parametrize(
    "w",
    [
        np.ones((32, 32, 3, 3), "f4"),
        np.full((32, 32, 3, 3), 1 / 9, "f4"),
        np.rint(normal(32, 32, 3, 3) * 40),
        masked(normal(32, 32, 3, 3)),
    ],
    ids=["ones", "box", "whole numbers", "causal mask"],
)
def test_filters_that_count_or_mask_are_convolved_directly(w, tmp_path):
    shape = (1, 32, 32, 32)
    # A trained layer of the same shape comes first, and its kernel must not be reused.
    assert "winograd" in load(convolution(shape, normal(*w.shape)), tmp_path)[1]
    assert "winograd" not in load(convolution(shape, w), tmp_path)[1]

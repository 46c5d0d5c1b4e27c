"""One product or convolution between a producer and an epilogue, with ONNX Runtime as reference."""

import math

import numpy as np
import onnx.parser
import onnxruntime
from onnx import numpy_helper

import onnxkiln

# Each layer's node, and the shapes of its input, its weights and its result.
LAYERS = {
    "matmul": ("MatMul(a, w)", ("n", 40), (40, 56), ("n", 56)),
    "conv": ("Conv<pads = [1, 1, 1, 1]>(a, w)", ("n", 32, 8, 8), (32, 32, 3, 3), ("n", 32, 8, 8)),
}
RELU = "y = Relu(b)"
RESIDUAL = "c = Add(b, r) y = Tanh(c)"


def make_model(layer, epilogue=RELU, producer="a = Identity(x)"):
    node, before, weights, after = LAYERS[layer]
    x, y = (f"float[{', '.join(map(str, shape))}]" for shape in (before, after))
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 18]>
        layer ({x} x, {y} r) => ({y} y) {{ {producer} b = {node} {epilogue} }}
    """)
    values = np.random.default_rng(0).normal(0, 0.1, weights).astype(np.float32)
    model.graph.initializer.append(numpy_helper.from_array(values, "w"))
    return model.SerializeToString()


def make_feeds(layer, count):
    rng, (_, before, _, after) = np.random.default_rng(count), LAYERS[layer]
    shapes = {"x": before[1:], "r": after[1:]}
    return {name: rng.standard_normal((count, *rest), np.float32) for name, rest in shapes.items()}


def problem_size(layer, count):
    _, before, _, after = LAYERS[layer]
    return count * (math.prod(before[1:]) + math.prod(after[1:]))


def product_step(artifact, layer, count):
    """The step that multiplies. Each of a kernel's settings has its own."""
    session = onnxkiln.InferenceSession(artifact)
    ran = {timed.index for timed in session.profile(make_feeds(layer, count))}
    (step,) = (index for index in ran if session.manifest.steps[index].schedule != "loops")
    return step


def assert_right(artifact, model, layer, *counts):
    ours, theirs = onnxkiln.InferenceSession(artifact), onnxruntime.InferenceSession(model)
    for feeds in (make_feeds(layer, count) for count in counts):
        np.testing.assert_allclose(ours.run(None, feeds)[0], theirs.run(None, feeds)[0], atol=1e-4)

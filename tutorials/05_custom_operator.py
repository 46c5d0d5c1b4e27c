"""Teach onnxkiln two operators: one that is compiled, and one that calls NumPy."""

import numpy as np
import onnx.parser

import onnxkiln
from onnxkiln_passes.ir import ops

MODEL = onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["" : 19, "example" : 1]>
    smooth (float[rows, columns] x) => (float[rows] y) {
        scaled = Abs(x)
        capped = example.SoftCap<limit = 2.0>(scaled)
        y = example.Median(capped)
    }
""").SerializeToString()

try:
    onnxkiln.InferenceSession(MODEL)
except onnxkiln.OnnxKilnError as error:
    print(f"Before registering them, {error}\n")


# This runs once, at compile time, on IR values. It fuses with its neighbours.
@onnxkiln.ir_op("example", "SoftCap")
def soft_cap(x, *, limit):
    return limit * ops.tanh(x / limit)


# This runs on every inference, on arrays. The compiler needs the result's type and rank.
@onnxkiln.numpy_op("example", "Median", results=[(np.float32, 1)])
def median(x):
    return np.median(x, axis=1)


options = onnxkiln.SessionOptions()
options.register_custom_op(soft_cap)
options.register_custom_op(median)
session = onnxkiln.InferenceSession(MODEL, options)

x = np.random.default_rng(0).standard_normal((3, 101), np.float32)
(y,) = session.run(None, {"x": x})
np.testing.assert_allclose(y, np.median(2 * np.tanh(np.abs(x) / 2), axis=1), rtol=1e-5)
print("Result:", y)
for step in session.manifest.steps:
    print("In Python:" if step.host else "One kernel:", " + ".join(step.op_types))

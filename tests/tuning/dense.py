"""A model of one kernel, with NumPy as its reference."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import onnxkiln

DEPTH, COLUMNS = 40, 56
PROBLEM = "matmul(f32[?, 40], constant f32[40, 56]) -> f32"
WEIGHTS = np.random.default_rng(0).standard_normal((DEPTH, COLUMNS), np.float32)
MODEL = helper.make_model(
    helper.make_graph(
        [
            helper.make_node("MatMul", ["x", "w"], ["product"], name="dense"),
            helper.make_node("Relu", ["product"], ["y"]),
        ],
        "dense",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", DEPTH])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", COLUMNS])],
        [numpy_helper.from_array(WEIGHTS, "w")],
    ),
    opset_imports=[helper.make_opsetid("", 18)],
).SerializeToString()


def feeds(rows):
    return {"x": np.random.default_rng(rows).standard_normal((rows, DEPTH), np.float32)}


def problem_size(rows):
    return rows * (DEPTH + COLUMNS)


def assert_right(artifact, *row_counts):
    session = onnxkiln.InferenceSession(artifact)
    for given in map(feeds, row_counts):
        expected = np.maximum(given["x"].astype(np.float64) @ WEIGHTS, 0)
        np.testing.assert_allclose(session.run(None, given)[0], expected, atol=1e-4)

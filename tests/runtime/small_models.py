"""Small ONNX models, and what they compute."""

import numpy as np
import onnx
from onnx import numpy_helper, parser

HEADER = '<ir_version: 9, opset_import: ["" : 19, "ai.onnx.ml" : 3, "my" : 1]>'
WEIGHTS = np.random.default_rng(0).standard_normal((4, 3), np.float32)
BIAS = np.array([1, -1, 0.5], np.float32)


def parse(text, **initializers):
    model = parser.parse_model(HEADER + text)
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in initializers.items())
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.op_type.lower()}_{index}"
    return model


def dense(weights=WEIGHTS):
    """Its bias can be overridden."""
    model = parse(
        """dense (float[batch, 4] x, float[3] bias) => (float[batch, 3] y, int64[batch] best) {
            product = MatMul(x, weights)
            sum = Add(product, bias)
            y = Relu(sum)
            best = ArgMax<axis = 1, keepdims = 0>(sum)
        }""",
        weights=weights,
        bias=BIAS,
    )
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    model.producer_name, model.domain, model.model_version = "tests", "example", 7
    model.doc_string, model.graph.doc_string = "One layer.", "Its graph."
    onnx.helper.set_model_props(model, {"colour": "red"})
    return model


def dense_input(batch=2):
    return np.random.default_rng(batch).standard_normal((batch, 4), np.float32)


def check_dense(outputs, x, weights=WEIGHTS, bias=BIAS):
    total = x @ weights + bias
    np.testing.assert_allclose(outputs[0], np.maximum(total, 0), rtol=1e-5, atol=1e-5, strict=True)
    np.testing.assert_array_equal(outputs[1], total.argmax(1), strict=True)


def counter():
    """Counts to `n`, which may take for ever."""
    return parse(
        """counter (int64 n) => (float count) {
            zero = Constant<value = float {0}>()
            go = Constant<value = bool {1}>()
            count = Loop(n, go, zero) <body = step (int64 i, bool c, float a) => (bool d, float b) {
                one = Constant<value = float {1}>()
                d = Identity(c)
                b = Add(a, one)
            }>
        }"""
    )


def divide_and_pick():
    return parse(
        """pick (int32[n] a, int32[n] b, int64[k] places) => (int32[k] picked) {
            quotient = Div(a, b)
            picked = Gather(quotient, places)
        }"""
    )


def save_external(path, weights=WEIGHTS, location="weights.bin"):
    (path.parent / location).unlink(missing_ok=True)
    onnx.save(dense(weights), path, save_as_external_data=True, location=location, size_threshold=0)
    return path

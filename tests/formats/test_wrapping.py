"""Hashes and order-preserving keys rely on integers that wrap, in generated code too."""

import numpy as np
import pytest
from formats.engines import Compiled, integers, make_model
from onnx import helper


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_generated_integer_arithmetic_wraps(dtype):
    nodes = [
        helper.make_node("Sub", ["zero", "x"], ["negated"]),
        helper.make_node("Mul", ["negated", "x"], ["product"]),
        helper.make_node("Add", ["product", "greatest"], ["sum"]),
        helper.make_node("Less", ["sum", "product"], ["wrapped"]),
    ]
    x, greatest = integers(dtype, 19), dtype(np.iinfo(dtype).max)
    model = make_model(nodes, {"x": x}, {"zero": dtype(0), "greatest": greatest}, ["wrapped"])
    (wrapped,) = Compiled(model)({"x": x})
    np.testing.assert_array_equal(wrapped, -x * x + greatest < -x * x)

"""Inputs whose rank the model does not declare."""

import json

import numpy as np
import onnx
import pytest

import onnxkiln
from onnxkiln.frontend import import_model
from onnxkiln.options import CompileOptions
from onnxkiln_runtime import OnnxKilnError

from .model_runs import assert_close, normal, parse, reference


def softmax():
    return parse("g (float[] x, float[n] b) => (float[] y) { s = Add(x, b) y = Softmax(s) }")


def feeds(*shape):
    return {"x": normal(*shape), "b": normal(1)}


def test_a_shape_can_be_given_when_compiling():
    model = softmax()
    options = CompileOptions(shapes={"x": ["batch", None, 3], "b": [1]}, dims={"batch": 2})
    assert [port.shape for port in import_model(model, options).inputs] == [[2, None, 3], [1]]
    assert model == softmax()


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({}, "input 'x' has no declared shape.*--shape"),
        ({"z": []}, r"no input 'z' \(inputs: x, b\)"),
        ({"x": [], "b": [1, 2]}, r"'b' has the shape \['n'\], not \[1, 2\]"),
        ({"x": [-1]}, "the shape of 'x' must be a list"),
        ({"x": "12"}, "the shape of 'x' must be a list"),
    ],
)
def test_a_missing_or_wrong_shape_is_explained(shapes, message):
    with pytest.raises(OnnxKilnError, match=message):
        import_model(softmax(), CompileOptions(shapes=shapes))


def test_a_default_must_fit_the_size_that_is_fixed():
    model = parse("g (float[n] w) => (y) { y = Relu(w) }", w=normal(2))
    with pytest.raises(OnnxKilnError, match=r"'w' has the shape \[9\], but its default"):
        import_model(model, CompileOptions(dims={"n": 9}))


def test_a_session_takes_the_ranks_of_each_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(softmax(), "model.onnx")
    options = onnxkiln.SessionOptions()
    options.enable_profiling = True
    with onnxkiln.InferenceSession("model.onnx", options) as session:
        ports = [(x.name, x.type, x.shape) for x in (*session.get_inputs(), *session.get_outputs())]
        assert ports == [
            ("x", "tensor(float)", []),
            ("b", "tensor(float)", ["n"]),
            ("y", "tensor(float)", []),
        ]
        for shape in ((2, 3), (4,), (5, 7)):
            assert_close(session.run(["y"], feeds(*shape)), reference(softmax())(feeds(*shape)))
        assert session.profile(feeds(4))
        with open(session.end_profiling()) as trace:
            assert sum(event["name"] == "model_run" for event in json.load(trace)) == 3

        binding, y = session.io_binding(), np.empty((2, 3), np.float32)
        for name, array in feeds(2, 3).items():
            binding.bind_ortvalue_input(name, onnxkiln.OrtValue.ortvalue_from_numpy(array))
        binding.bind_ortvalue_output("y", onnxkiln.OrtValue.ortvalue_from_numpy(y))
        session.run_with_iobinding(binding)
        assert_close([y], reference(softmax())(feeds(2, 3)))
        with pytest.raises(OnnxKilnError, match="'x' is missing"):
            session.run(None, {"b": normal(1)})
    with pytest.raises(OnnxKilnError, match="closed"):
        session.run(None, feeds(4))


def test_a_session_needs_shapes_where_the_outputs_have_no_types():
    with pytest.raises(OnnxKilnError, match="input 'x' has no declared shape"):
        onnxkiln.InferenceSession(parse("g (float[] x) => (y) { y = Relu(x) }").SerializeToString())

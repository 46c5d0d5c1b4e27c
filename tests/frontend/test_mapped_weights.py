"""Weights inside a model's file are read where they lie."""

import random

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

import onnxkiln
from onnxkiln.frontend.reading import mapped_weights
from onnxkiln.frontend.reading.files import TensorReader, read_model


def model_of(arrays):
    tensors = [numpy_helper.from_array(array, f"w{k}") for k, array in enumerate(arrays)]
    text = '<ir_version: 9, opset_import: ["" : 19]> g (float[n, 129] x) => (float[n, 257] y)'
    model = onnx.parser.parse_model(text + "{ y = MatMul(x, w0) }")
    model.graph.initializer.extend(tensors)
    return model


def test_a_mapped_model_equals_the_one_that_protobuf_parses(tmp_path):
    rng = np.random.default_rng(0)
    types = map(helper.tensor_dtype_to_np_dtype, (1, 9, 7, 10, 16, 22))
    arrays = [rng.integers(0, 7, size).astype(dtype) for dtype in types for size in (3, 200_001)]
    onnx.save(whole := model_of(arrays), path := tmp_path / "m.onnx")
    model, reader = read_model(path), TensorReader(path)
    assert model.ByteSize() < 2000
    for tensor, array in zip(model.graph.initializer, arrays, strict=True):
        np.testing.assert_array_equal(reader.dense(tensor), array, strict=True)
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    assert model == whole


@pytest.mark.parametrize("shift", range(4))
def test_weights_at_any_alignment_give_the_right_result(shift, tmp_path):
    rng = np.random.default_rng(0)
    x, weights = rng.random((2, 129), np.float32), rng.random((129, 257), np.float32)
    model = model_of([weights])
    model.producer_name = "x" * (1 + shift)
    onnx.save(model, tmp_path / "m.onnx")
    (y,) = onnxkiln.InferenceSession(tmp_path / "m.onnx").run(None, {"x": x})
    np.testing.assert_allclose(y, x @ weights, rtol=1e-5)


def test_damaged_bytes_are_refused_wherever_protobuf_refuses_them(monkeypatch):
    monkeypatch.setattr(mapped_weights, "FEWEST_MAPPED_BYTES", 16)
    original, rng = model_of([np.ones(8, np.float32)] * 2).SerializeToString(), random.Random(0)
    refused = 0
    for _ in range(1000):
        content, at = bytearray(original), rng.randrange(len(original))
        content[at : at + rng.choice([1, 1, 1000])] = rng.randbytes(1)
        try:
            onnx.ModelProto.FromString(bytes(content))
        except DecodeError:
            refused += 1
            with pytest.raises(DecodeError):
                mapped_weights.parse_mapped(memoryview(content))
    assert refused > 300

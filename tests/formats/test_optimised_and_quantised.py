"""Models that ONNX Runtime's optimiser and quantisers really produce."""

import numpy as np
import onnx
import onnxruntime
import pytest
from formats import networks
from formats.engines import (
    Interpreted,
    Reference,
    assert_agrees,
    assert_close,
    integers,
    normal,
    one_node,
)
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_by_fusion

from benchmarks.rounding import compare_layers
from onnxkiln_passes.ir import primitives
from onnxkiln_passes.ir.dtypes import I16


def op_types(model):
    return {node.op_type for node in model.graph.node}


def optimised(model, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(options.optimized_model_filepath)


def calibrated(model, feeds, folder, **options):
    class Reader(quantization.CalibrationDataReader):
        batches = iter([feeds])

        def get_next(self):
            return next(self.batches, None)

    onnx.save(model, folder / "float.onnx")
    quantization.quantize_static(folder / "float.onnx", folder / "static.onnx", Reader(), **options)
    return onnx.load(folder / "static.onnx")


def dynamic(model, folder, **options):
    onnx.save(model, folder / "float.onnx")
    options["extra_options"] = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(folder / "float.onnx", folder / "dynamic.onnx", **options)
    return onnx.load(folder / "dynamic.onnx")


def assert_rounding_alone(engine, model, feeds):
    layers = compare_layers(model, feeds, engine)
    assert len(layers) > 3
    assert [layer for layer in layers if not layer.is_rounding] == []


def test_the_transformer_optimiser(engine):
    model, feeds = networks.encoder()
    fused = optimize_by_fusion(model, "bert", num_heads=4, hidden_size=32)
    fused.topological_sort()
    expected = {"Attention", "EmbedLayerNormalization", "SkipLayerNormalization", "BiasGelu"}
    assert expected <= op_types(fused.model)
    assert_agrees(engine, fused.model, feeds)
    fused.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    fused.topological_sort()
    assert_agrees(engine, fused.model, feeds, tolerance=3e-3)


@pytest.mark.parametrize(
    ("network", "expected"), [(networks.convolutional, "FusedConv"), (networks.encoder, "BiasGelu")]
)
def test_the_graph_optimiser(engine, network, expected, tmp_path):
    model, feeds = network()
    model = optimised(model, tmp_path)
    assert expected in op_types(model)
    assert_agrees(engine, model, feeds)


@pytest.mark.parametrize("network", [networks.convolutional, networks.encoder])
@pytest.mark.parametrize(
    ("form", "activations", "per_channel"),
    [
        (QuantFormat.QDQ, QuantType.QInt8, True),
        (QuantFormat.QDQ, QuantType.QUInt8, False),
        (QuantFormat.QOperator, QuantType.QUInt8, True),
    ],
)
def test_static_quantisation(engine, network, form, activations, per_channel, tmp_path):
    model, feeds = network()
    options = {"quant_format": form, "activation_type": activations, "per_channel": per_channel}
    # ONNX Runtime's integer kernels saturate unless weights have 7 bits.
    model = calibrated(
        model, feeds, tmp_path, reduce_range=form is QuantFormat.QOperator, **options
    )
    assert_rounding_alone(engine, model, feeds)


@pytest.mark.parametrize("network", [networks.convolutional, networks.encoder])
def test_dynamic_quantisation(engine, network, tmp_path):
    model, feeds = network()
    model = dynamic(model, tmp_path, weight_type=QuantType.QUInt8)
    assert {"ConvInteger", "MatMulInteger"} & op_types(model)
    assert_rounding_alone(engine, model, feeds)


def test_dynamic_quantisation_of_an_optimised_transformer(engine, tmp_path):
    model, feeds = networks.encoder()
    fused = optimize_by_fusion(model, "bert", num_heads=4, hidden_size=32).model
    model = optimised(dynamic(fused, tmp_path, weight_type=QuantType.QUInt8), tmp_path)
    assert {"QAttention", "QEmbedLayerNormalization", "DynamicQuantizeMatMul"} <= op_types(model)
    assert_agrees(engine, model, feeds, tolerance=1e-2)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_quantised_lstm_stays_near_the_float_one(engine, per_channel, tmp_path):
    net = networks.Network()
    weights = net.weight(2, 32, 5) * 4, net.weight(2, 32, 8) * 4, net.weight(2, 64)
    y = net.LSTM("x", *weights, hidden_size=8, direction="bidirectional")
    original, feeds = net.model({"x": normal(6, 3, 5)}, y, [None, 2, 3, 8], free=[0])
    model = dynamic(original, tmp_path, per_channel=per_channel)
    assert op_types(model) == {"DynamicQuantizeLSTM"}
    assert_close(engine(model)(feeds), Reference(original)(feeds), tolerance=1e-2)


@pytest.mark.parametrize("form", [QuantFormat.QOperator, QuantFormat.QDQ])
@pytest.mark.parametrize("symmetric", [False, True])
def test_four_bit_weights(engine, form, symmetric):
    model, feeds = networks.encoder()
    if form is QuantFormat.QDQ:
        model = onnx.version_converter.convert_version(model, 21)
    quantizer = MatMulNBitsQuantizer(
        model, block_size=16, is_symmetric=symmetric, quant_format=form
    )
    quantizer.process()
    quantizer.model.topological_sort()
    assert {"MatMulNBits", "DequantizeLinear"} & op_types(quantizer.model.model)
    assert_agrees(engine, quantizer.model.model, feeds)


def integer_products(model):
    nodes = [n for n in Interpreted(model).nodes() if n.op in (primitives.matmul, primitives.conv)]
    return [node.operands[0].dtype is I16 for node in nodes]


def test_every_product_of_a_qdq_model_is_an_integer_one(tmp_path):
    model = calibrated(*networks.convolutional(), tmp_path, per_channel=True)
    assert integer_products(model) == [True] * 5


@pytest.mark.parametrize(
    ("depth", "axis", "dtype", "exact"),
    [
        (8, 1, np.int8, True),
        (8, 0, np.int8, False),  # A scale for each term of a sum.
        (8, 1, np.int16, False),
        (33100, 1, np.int8, False),  # int32 could overflow.
    ],
)
def test_a_product_is_on_integers_only_where_that_is_exact(engine, depth, axis, dtype, exact):
    net, (low, high) = networks.Network(), (np.iinfo(dtype).min, np.iinfo(dtype).max)
    w = np.full((depth, 8), high, dtype)
    scales, zeros = np.float32(range(1, w.shape[axis] + 1)), np.full(w.shape[axis], low, dtype)
    x = net.DequantizeLinear("x", 0.5, np.uint8(0))
    y = net.MatMul(x, net.DequantizeLinear(w, scales, zeros, axis=axis))
    model, feeds = net.model({"x": np.full((2, depth), 255, np.uint8)}, y, [2, 8], free=[])
    model.opset_import[0].version = 21
    assert integer_products(model) == [exact]
    assert_agrees(engine, model, feeds, tolerance=1e-3)


@pytest.mark.parametrize(("scale", "zero"), [(0.1, 3), (0.2, 3), (0.1, 4)])
def test_a_round_trip_cancels_only_with_the_same_parameters(engine, scale, zero):
    net = networks.Network()
    y = net.QuantizeLinear(net.DequantizeLinear("x", 0.1, np.int8(3)), scale, np.int8(zero))
    y = net.Cast(y, to=1)
    assert_agrees(engine, *net.model({"x": integers(np.int8, 300)}, y, [300], free=[]))


@pytest.mark.parametrize("scale", [0.1, -0.1])
def test_a_maximum_is_taken_of_integers_only_under_a_positive_scale(engine, scale):
    net = networks.Network()
    y = net.MaxPool(net.DequantizeLinear("x", scale, np.int8(3)), kernel_shape=[2], pads=[1, 1])
    assert_agrees(engine, *net.model({"x": integers(np.int8, 1, 3, 9)}, y, [1, 3, 10], free=[]))


def test_full_range_integer_products_do_not_saturate(engine):
    a, b = integers(np.uint8, 2, 5, 300), integers(np.int8, 300, 19)
    a_zero, b_zero = integers(np.uint8, 5), integers(np.int8, 19)
    model, feeds = one_node("MatMulInteger", a, b, a_zero, b_zero)
    expected = (np.int32(a) - a_zero[:, None]) @ (np.int32(b) - b_zero)
    np.testing.assert_array_equal(engine(model)(feeds)[0], expected, strict=True)


@pytest.mark.parametrize("x", [normal(4, 9), np.zeros(3, np.float32), 1 + abs(normal(5))])
def test_dynamic_ranges_include_zero(engine, x):
    assert_agrees(engine, *one_node("DynamicQuantizeLinear", x, outputs=3), tolerance=0)

"""Operators on 8-bit tensors. Most are a standard one between dequantising and quantising."""

from __future__ import annotations

from typing import Any

from onnxkiln_passes.ir import ops
from onnxkiln_passes.ir.dtypes import F32, DType
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.quantization import dequantize

from ...registry import Site, converts
from ..delegation import standard, standard_results
from ..quantized.products import matmul_integer, product_scale, requantize, scaled_matmul
from ..quantized.quantization import (
    dequantize_linear,
    dynamic_quantize_linear,
    quantize_linear,
    zero_point,
)
from . import DOMAIN, plus
from .fused import embed_layer_normalization


def _quantized(y: Value, scale: Value, zero: Value | None, dtype: DType) -> Value:
    return quantize_linear(y, scale, zero_point(zero, dtype))


@converts(
    "QLinearAveragePool",
    "QLinearGlobalAveragePool",
    "QLinearLeakyRelu",
    "QLinearSigmoid",
    "QLinearSoftmax",
    domain=DOMAIN,
)
def unary(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None,
    *,
    node: Site,
    channels_last: int = 0,
    **attributes: Any,
) -> Value:
    real = dequantize_linear(ops.move_axis(x, -1, 1) if channels_last else x, x_scale, x_zero)
    y = standard(node, node.op_type.removeprefix("QLinear"), real, **attributes)
    return _quantized(ops.move_axis(y, 1, -1) if channels_last else y, y_scale, y_zero, x.dtype)


@converts("QLinearAdd", "QLinearMul", domain=DOMAIN)
def binary(
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None,
    *,
    node: Site,
) -> Value:
    operands = dequantize_linear(a, a_scale, a_zero), dequantize_linear(b, b_scale, b_zero)
    y = standard(node, node.op_type.removeprefix("QLinear"), *operands)
    return _quantized(y, y_scale, y_zero, a.dtype)


def _dequantize_triples(inputs: tuple[Value, ...]) -> list[Value]:
    require(inputs and len(inputs) % 3 == 0, "each tensor needs a scale and a zero point")
    return list(map(dequantize_linear, inputs[::3], inputs[1::3], inputs[2::3]))


@converts("QLinearConcat", domain=DOMAIN)
def concat(y_scale: Value, y_zero: Value, *inputs: Value, axis: int) -> Value:
    parts = _dequantize_triples(inputs)
    return ops.concat([quantize_linear(part, y_scale, y_zero) for part in parts], axis)


@converts("QLinearWhere", domain=DOMAIN)
def where(condition: Value, *inputs: Value) -> Value:
    require(len(inputs) == 8, "it takes 9 inputs")
    return quantize_linear(ops.where(condition, *_dequantize_triples(inputs[:6])), *inputs[6:])


@converts("QGemm", domain=DOMAIN)
def gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None,
    y_scale: Value | None,
    y_zero: Value | None,
    *,
    alpha: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Value:
    a, b = ops.swap_last(a) if trans_a else a, ops.swap_last(b) if trans_b else b
    sums = plus(matmul_integer(a, b, a_zero, b_zero), c).astype(F32)
    unit = product_scale(a, a_scale * alpha, b_scale)
    if y_scale is None:
        return sums * unit
    return requantize(sums * (unit / y_scale), zero_point(y_zero, a.dtype))


@converts("MatMulIntegerToFloat", domain=DOMAIN)
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None,
    b_zero: Value | None,
    bias: Value | None,
) -> Value:
    product = scaled_matmul(a, a_scale, a_zero, b, b_scale, b_zero)
    return plus(ops.demote(product, a_scale.dtype), bias)


@converts("DynamicQuantizeMatMul", domain=DOMAIN)
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None, bias: Value | None
) -> Value:
    return plus(scaled_matmul(*dynamic_quantize_linear(a), b, b_scale, b_zero), bias)


@converts("QEmbedLayerNormalization", domain=DOMAIN)
def quantized_embed_layer_normalization(
    ids: Value, segment_ids: Value | None, *inputs: Any, epsilon: float = 1e-12
) -> tuple[Value, Value]:
    require(len(inputs) == 16, "it takes 18 inputs")
    words, places, segments, scale, shift = (
        table and dequantize_linear(table, *parameters)
        for table, *parameters in zip(inputs[:5], inputs[6:11], inputs[11:])
    )
    return embed_layer_normalization(
        ids, segment_ids, words, places, segments, scale, shift, inputs[5], epsilon=epsilon
    )[:2]


@converts("DynamicQuantizeLSTM", domain=DOMAIN)
def dynamic_quantize_lstm(
    x: Value, w: Value, r: Value, *inputs: Any, node: Site, **attributes: Any
) -> tuple[Value, ...]:
    """Only the weights are quantised: inputs and states stay float32."""
    require(len(inputs) == 9, "it takes 12 inputs")

    def weights(q: Value, *parameters: Value) -> Value:
        per_gate = [ops.unsqueeze(each, range(each.rank, 3)) for each in parameters]
        return dequantize(*ops.align(ops.swap_last(q), *per_gate))

    operands = x, weights(w, *inputs[5:7]), weights(r, *inputs[7:]), *inputs[:5]
    return standard_results(node, "LSTM", *operands, **attributes)

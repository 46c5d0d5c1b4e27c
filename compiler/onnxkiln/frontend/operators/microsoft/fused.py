"""Standard operators fused together: activations, products and normalisations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxkiln_passes.ir import composites, ops
from onnxkiln_passes.ir.dtypes import I32
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_runtime.errors import Unsupported

from ...registry import Site, converts
from ..delegation import standard
from ..layers.convolution import channels_first, channels_last
from ..layers.normalization import inverse_rms
from . import DOMAIN, plus


@converts("Gelu", "BiasGelu", domain=DOMAIN)
def gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.widened(composites.gelu, plus(x, bias), approximate=False)


@converts("FastGelu", domain=DOMAIN)
def fast_gelu(x: Value, bias: Value | None) -> Value:
    return ops.widened(composites.gelu, plus(x, bias), approximate=True)


@converts("QuickGelu", domain=DOMAIN)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return x * ops.sigmoid(x * alpha)


@converts("FusedMatMul", "TransposeMatMul", domain=DOMAIN)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
    trans_batch_a: int = 0,
    trans_batch_b: int = 0,
) -> Value:
    def arranged(x: Value, batch: int, swap: int) -> Value:
        x = ops.move_axis(x, 0, -2) if batch else x
        return ops.swap_last(x) if swap and x.rank > 1 else x

    product = ops.matmul(arranged(a, trans_batch_a, trans_a), arranged(b, trans_batch_b, trans_b))
    return product * alpha


def _activated(node: Site, x: Value, activation: str, parameters: Sequence[float]) -> Value:
    if activation == "Clip":
        return standard(node, "Clip", x, *(ops.constant(bound, x.dtype) for bound in parameters))
    names = ("alpha", "gamma" if activation == "Selu" else "beta")
    attributes: dict[str, Any] = dict(zip(names, parameters))
    return standard(node, activation, x, **attributes) if activation else x


@converts("FusedConv", domain=DOMAIN)
def fused_conv(
    x: Value,
    w: Value,
    bias: Value | None,
    residual: Value | None,
    *,
    node: Site,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Value:
    y = plus(standard(node, "Conv", x, w, bias, **window), residual)
    return _activated(node, y, activation, activation_params)


@converts("FusedGemm", domain=DOMAIN)
def fused_gemm(
    a: Value, b: Value, c: Value | None, *, node: Site, activation: str = "", **attributes: Any
) -> Value:
    names = [name for name in sorted(attributes) if name.startswith("activation_")]
    own = {name.removeprefix("activation_"): attributes.pop(name) for name in names}
    y = standard(node, "Gemm", a, b, c, **attributes)
    return standard(node, activation, y, **own) if activation else y


def _normalized(x: Value, axes: Sequence[int], epsilon: float, centre: bool) -> tuple[Value, ...]:
    """The result, the mean and the inverse of the standard deviation."""
    axes, wide = ops.normalize_axes(axes, x.rank), ops.widen(x)
    norm = composites.layer_norm if centre else composites.rms_norm
    mean = ops.mean(wide, axes)
    inverse = inverse_rms(wide - mean if centre else wide, axes, epsilon)
    y = ops.demote(norm(wide, axes=axes, epsilon=epsilon), x.dtype)
    return y, mean if centre else ops.full(mean.shape, 0, mean.dtype), inverse


@converts("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, Value]:
    axes = range(ops.normalize_axis(axis, x.rank), x.rank)
    y, _, inverse = _normalized(x, axes, epsilon, centre=False)
    return y.astype(scale.dtype) * scale, inverse


@converts("SkipLayerNormalization", domain=DOMAIN)
def skip_layer_normalization(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None,
    bias: Value | None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = plus(x, bias) + skip
    y, *statistics = _normalized(total, [-1], epsilon, centre=True)
    return plus(y * scale, shift), *statistics, total


@converts("SkipSimplifiedLayerNormalization", domain=DOMAIN)
def skip_simplified_layer_normalization(
    x: Value, skip: Value, scale: Value, bias: Value | None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = plus(x, bias) + skip
    y, *statistics = _normalized(total, [-1], epsilon, centre=False)
    return y * scale, *statistics, total


@converts("EmbedLayerNormalization", domain=DOMAIN)
def embed_layer_normalization(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    places: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, Value, Value]:
    require(ids.rank == 2, "input_ids must be [batch, length]")
    position_ids = ops.iota(ids.shape[1:]) if position_ids is None else position_ids
    total = ops.gather(words, ids) + ops.gather(places, position_ids)
    if segments is not None and segment_ids is not None:
        total += ops.gather(segments, segment_ids)
    lengths = ops.full(ids.shape[:1], 0, I32)
    if mask is not None:
        lengths = ops.collapse(ops.equal(mask, 1).astype(I32), "add", [1])
    return _normalized(total, [-1], epsilon, centre=True)[0] * scale + shift, lengths, total


@converts("CDist", domain=DOMAIN)
def pairwise_distance(a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    require(metric in ("sqeuclidean", "euclidean"), f"the metric {metric!r} is not supported")
    difference = ops.unsqueeze(a, [1]) - b
    squares = ops.collapse(difference * difference, "add", [2])
    return ops.sqrt(squares) if metric == "euclidean" else squares


@converts("GatedAdd", domain=DOMAIN)
def gated_add(x: Value, y: Value, gate: Value, gate_weight: Value | None) -> Value:
    if gate_weight is not None:
        raise Unsupported("gate_weight is not supported")
    return x + y * gate


@converts("NhwcMaxPool", domain=DOMAIN)
def channels_last_max_pool(x: Value, *, node: Site, **window: Any) -> Value:
    return channels_last(standard(node, "MaxPool", channels_first(x), **window))

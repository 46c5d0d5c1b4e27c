"""Mixtures of experts. A token is multiplied only by the experts that it chooses."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from onnxkiln_passes.ir import composites, ops, sizes
from onnxkiln_passes.ir.dtypes import F32, U8, U32
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Size
from onnxkiln_runtime.errors import Unsupported

from ...registry import converts
from ..indices import element, flip
from ..numeric.linear_algebra import grouped_product
from ..quantized.packing import bit_fields
from ..tensors.slicing import split_into
from . import DOMAIN
from .blocked import dequantized, precomputed

_PLAIN_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "identity": lambda x: x,
    "relu": lambda x: ops.maximum(x, 0),
    "relu2": lambda x: ops.maximum(x, 0) * ops.maximum(x, 0),
    "gelu": lambda x: composites.gelu(x, approximate=True),
    "silu": lambda x: x * ops.sigmoid(x),
}


@dataclass(frozen=True)
class _Projection:
    """One matrix for each expert."""

    weights: Value
    bias: Value | None

    def rows(self, depth: Size) -> Value:
        """As [experts * outputs, depth]. Older models name the last two axes in the other order."""
        return ops.reshape(self.weights, (self.weights.count // depth, depth))

    def __call__(self, x: Value, chosen: Value) -> Value:
        matrices = ops.swap_last(self.rows(x.shape[1]))
        return grouped_product(x, matrices, chosen, self.weights.shape[0], self.bias)


@dataclass(frozen=True)
class _Quantized(_Projection):
    scales: Value | None
    zeros: Value | None
    bits: int
    block_size: int

    def rows(self, depth: Size) -> Value:
        require(self.bits in (2, 3, 4, 8), "weights have 2, 3, 4 or 8 bits")
        require(self.weights.dtype is U8 and self.scales, "it needs uint8 weights and their scales")
        assert self.scales
        packed, zeros, bits = self.weights, self.zeros, self.bits
        experts, count = packed.shape[0], packed.count * 8 // (bits * depth)
        block_size = self.block_size if self.scales.rank == 3 else 0
        if bits == 3:
            packed, zeros, bits = _as_nibbles(packed), ops.constant(4, F32), 4
        elif zeros is not None and not block_size:  # They are packed across an expert's rows.
            zeros = bit_fields(ops.reshape(zeros, (experts, zeros.count // experts)), bits)
            zeros = precomputed(ops.narrow(zeros, 1, 0, count // experts).astype(F32))
        return dequantized(packed, self.scales, zeros, (count, depth), bits, block_size)


def _as_nibbles(packed: Value) -> Value:
    """Codes of three bits in four each, which kernels can decode."""
    triples = ops.reshape(packed, (packed.count // 3, 3)).astype(U32)
    low, middle, high = split_into(triples, 1, [1] * 3)
    pairs = (low | middle << 8 | high << 16) >> ops.constant(range(0, 24, 6), U32)
    return precomputed((pairs & 7 | pairs << 1 & 0x70).astype(U8))


@dataclass(frozen=True)
class _Activation:
    activation_type: str = "relu"
    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    swiglu_fusion: int = 0
    swiglu_limit: float = math.inf
    swiglu_limit_after_activation: int = 0

    def __call__(self, gate: Value, linear: Value | None) -> Value:
        if plain := _PLAIN_ACTIVATIONS.get(self.activation_type):
            activated = plain(gate)
            return activated if linear is None else activated * linear
        gated = self.activation_type in ("swiglu", "geglu")
        require(gated, f"{self.activation_type!r} is not an activation")
        if linear is None:
            gate, linear = self._apart(gate)
        if self.activation_type == "geglu":
            return composites.gelu(gate, approximate=True) * linear
        limit, late = self.swiglu_limit, self.swiglu_limit_after_activation
        gate = gate if late else ops.minimum(gate, limit)
        gate *= ops.sigmoid(gate * self.activation_alpha)
        gate = ops.minimum(gate, limit) if late else gate
        return gate * (ops.clamp(linear, -limit, limit) + self.activation_beta)

    def _apart(self, fused: Value) -> Sequence[Value]:
        require(self.swiglu_fusion in (1, 2), "a gate needs fc3, or a swiglu_fusion of 1 or 2")
        rows, half = fused.shape[0], fused.shape[1] // 2
        if self.swiglu_fusion == 2:
            return split_into(fused, 1, [half, half])
        return [element(ops.reshape(fused, (rows, half, 2)), k, 2) for k in (0, 1)]


def _logits(x: Value, logits: Value, experts: Size, sparse_mixer: int) -> Value:
    """As [tokens, experts]."""
    if sparse_mixer:
        raise Unsupported("use_sparse_mixer is not supported")
    require(x.rank in (2, 3), "the input must have 2 or 3 axes")
    logits = ops.require_shape(logits, (*logits.shape[:-1], experts), "the number of experts")
    return ops.reshape(ops.widen(logits), (sizes.product(x.shape[:-1]), experts))


def _best(logits: Value, k: int, *, later_wins: bool = True) -> Value:
    require(k > 0, "k must be positive")
    if not later_wins:
        return ops.sort(logits, k, descending=True)
    return ops.from_size(logits.shape[1] - 1) - ops.sort(flip(logits, 1), k, descending=True)


def _shares(logits: Value, chosen: Value, normalize: int) -> Value:
    if normalize:
        return composites.softmax(ops.take_along_axis(logits, chosen, 1), axis=1)
    return ops.take_along_axis(composites.softmax(logits, axis=1), chosen, 1)


def _mix(
    x: Value,
    chosen: Value,
    shares: Value,
    projections: Sequence[_Projection | None],
    activation: _Activation,
) -> Value:
    (tokens, k), hidden = chosen.shape, x.shape[-1]
    rows = ops.expand(ops.reshape(ops.widen(x), (tokens, 1, hidden)), (tokens, k, hidden))
    rows, experts = ops.reshape(rows, (tokens * k, hidden)), ops.reshape(chosen, [tokens * k])
    up, down, linear = projections
    assert up and down
    inner = activation(up(rows, experts), linear(rows, experts) if linear else None)
    outputs = ops.reshape(down(inner, experts), (tokens, k, hidden))
    shares = ops.unsqueeze(shares, [2])
    total = ops.reduce(ops.where(shares <= 0, 0, outputs * shares), "add", [1])
    return ops.demote(ops.reshape(total, x.shape), x.dtype)


@converts("MoE", domain=DOMAIN)
def mixture_of_experts(
    x: Value,
    logits: Value,
    fc1: Value,
    fc1_bias: Value | None,
    fc2: Value,
    fc2_bias: Value | None,
    fc3: Value | None,
    fc3_bias: Value | None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    **activation: Any,
) -> Value:
    logits = _logits(x, logits, fc1.shape[0], use_sparse_mixer)
    chosen = _best(logits, k)
    shares = _shares(logits, chosen, normalize_routing_weights)
    parts = ((fc1, fc1_bias), (fc2, fc2_bias), (fc3, fc3_bias))
    projections = [_Projection(weights, bias) if weights else None for weights, bias in parts]
    return _mix(x, chosen, shares, projections, _Activation(**activation))


@converts("QMoE", domain=DOMAIN)
def quantized_mixture_of_experts(
    x: Value,
    logits: Value,
    fc1: Value,
    fc1_scales: Value | None,
    fc1_bias: Value | None,
    fc2: Value,
    fc2_scales: Value | None,
    fc2_bias: Value | None,
    fc3: Value | None,
    fc3_scales: Value | None,
    fc3_bias: Value | None,
    fc1_zeros: Value | None,
    fc2_zeros: Value | None,
    fc3_zeros: Value | None,
    router_weights: Value | None,
    *float_format_scales: Value | None,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    accuracy_level: int = 0,
    **activation: Any,
) -> Value:
    if quant_type != "int" or weights_prepacked == 1 or any(float_format_scales):
        raise Unsupported("only integer weights that are not prepacked for CUDA are supported")
    logits = _logits(x, logits, fc1.shape[0], use_sparse_mixer)
    # ONNX Runtime has a kernel for 3 bits and one for the rest, and they route differently.
    three_bits = 3 in (expert_weight_bits, fc1_expert_weight_bits, fc2_expert_weight_bits)
    chosen = _best(logits, k, later_wins=not three_bits)
    if router_weights is None:
        shares = _shares(logits, chosen, normalize_routing_weights or not three_bits)
    else:
        router_weights = ops.reshape(ops.widen(router_weights), logits.shape)
        shares = ops.take_along_axis(router_weights, chosen, 1)
        if normalize_routing_weights and not three_bits:
            total = ops.reduce(shares, "add", [1])
            shares = ops.where(ops.equal(total, 0), 0, shares / total)
    parts = (
        (fc1, fc1_bias, fc1_scales, fc1_zeros, fc1_expert_weight_bits),
        (fc2, fc2_bias, fc2_scales, fc2_zeros, fc2_expert_weight_bits),
        (fc3, fc3_bias, fc3_scales, fc3_zeros, fc3_expert_weight_bits),
    )
    projections = [
        _Quantized(weights, bias, scales, zeros, bits or expert_weight_bits, block_size)
        if weights
        else None
        for weights, bias, scales, zeros, bits in parts
    ]
    return _mix(x, chosen, shares, projections, _Activation(**activation))

"""The attention operators of optimised transformers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxkiln_passes.ir import composites, control, ops, sizes
from onnxkiln_passes.ir.dtypes import BOOL, I32
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Size

from ...attending import Scores, after, join_heads, per_batch, positions, rotate, split_heads
from ...registry import Site, Static, converts
from ..attention import rotary_embedding
from ..quantized_products import scaled_matmul
from ..slicing import split_into
from . import DOMAIN, plus


def _unpadded(mask: Value, scores: Scores) -> Value:
    """Where keys are not padding, from a mask or from their ends, perhaps followed by starts."""
    batch, _, length, total = scores.shape
    if mask.rank == 1:
        key = positions(total, 3)
        # Starts that are left out are zero.
        fits = sizes.maximum(sizes.equal(mask.count, batch), sizes.equal(mask.count, 2 * batch))
        control.check(fits, "{0} key positions do not fit a batch of {1}", mask.count, batch)
        ends, starts = split_into(ops.pad_to(mask, 0, 2 * batch), 0, [batch, batch])
        return (per_batch(starts) <= key) & (key < per_batch(ends))
    if mask.rank == 4:
        return ops.narrow(ops.narrow(mask, 2, total - length, length), 3, 0, total) > 0
    return ops.unsqueeze(mask, range(1, 5 - mask.rank)) > 0


def _mask(scores: Scores, mask: Value | None, filter_value: float, causal: int, past: Size) -> None:
    if mask is not None:
        scores.add(
            ops.where(_unpadded(mask, scores), ops.constant(0, scores.q.dtype), filter_value)
        )
    if causal:
        scores.restrict_to_window(ops.from_size(past, I32), beyond=0)


def _self_attention(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    attention_bias: Value | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[Size] = (),
    scale: float | None = None,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> tuple[Value, Value]:
    require(not do_rotary, "do_rotary is not supported")
    require(not past_present_share_buffer, "past_present_share_buffer is not supported")
    widths = qkv_hidden_sizes or [projected.shape[-1] // 3] * 3
    q, k, v = (split_heads(part, num_heads) for part in split_into(projected, -1, widths))
    if past is not None:
        k, v = map(after, (ops.squeeze(half, [0]) for half in split_into(past, 0, [1, 1])), (k, v))
    scores = Scores(q, k, scale)
    _mask(scores, mask, mask_filter_value, unidirectional, k.shape[2] - q.shape[2])
    scores.add(attention_bias)
    cached = [ops.unsqueeze(each, [0]) for each in (k, v) if each.shape == k.shape]
    return join_heads(scores.attend(v)), ops.concat(cached, 0)


@converts("Attention", domain=DOMAIN)
def attention(
    x: Value,
    weights: Value,
    bias: Value | None,
    mask: Value | None,
    past: Value | None,
    attention_bias: Value | None,
    **attributes: Any,
) -> tuple[Value, Value]:
    projected = plus(ops.matmul(x, weights), bias)
    return _self_attention(projected, mask, past, attention_bias, **attributes)


@converts("QAttention", domain=DOMAIN)
def quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None,
    x_zero: Value | None,
    weight_zero: Value | None,
    past: Value | None,
    **attributes: Any,
) -> tuple[Value, Value]:
    projected = scaled_matmul(x, x_scale, x_zero, weights, weight_scale, weight_zero)
    return _self_attention(projected.astype(bias.dtype) + bias, mask, past, None, **attributes)


@converts("MultiHeadAttention", domain=DOMAIN)
def multi_head_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    bias: Value | None,
    mask: Value | None,
    attention_bias: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    *,
    node: Site,
    num_heads: int,
    scale: float | None = None,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
) -> tuple[Value, ...]:
    def unpacked(x: Value, count: int) -> list[Value]:
        require(x.rank == 5, "packed inputs must have 5 axes")
        shape = (*x.shape[:2], x.shape[2] * x.shape[4])
        return [ops.reshape(part, shape) for part in split_into(x, 3, [1] * count)]

    if k is None:
        q, k, v = unpacked(q, 3)
    elif v is None:
        k, v = unpacked(k, 2)
    if bias is not None:
        width = q.shape[2]
        biases = split_into(bias, -1, [width, width, bias.count - 2 * width])
        # Keys and values that come as heads are a cache, which has its bias already.
        q, k, v = (x + b if x.rank == 3 else x for x, b in zip((q, k, v), biases))
    q, k, v = (split_heads(x, num_heads) if x.rank == 3 else x for x in (q, k, v))
    k, v = after(past_key, k), after(past_value, v)
    scores = Scores(q, k, scale)
    # One query sees every key, as it does in ONNX Runtime.
    past = 0 if past_key is None else past_key.shape[2]
    start = sizes.select(sizes.equal(q.shape[2], 1), k.shape[2], past)
    _mask(scores, mask, mask_filter_value, unidirectional, start)
    scores.add(attention_bias)
    results = (join_heads(scores.attend(v)), k, v)
    return (*results, scores.masked().astype(q.dtype)) if node.wants(3) else results


@converts("RotaryEmbedding", domain=DOMAIN)
def rotary_embedding_by_position(
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Value:
    require(scale == 1 and not is_packed_batching, "scale and packed batches are not supported")
    if position_ids.rank < 2:  # The position of the first token.
        position_ids = ops.reshape(position_ids, (1, 1)) + ops.iota((1, x.shape[-2]), 1)
    pairs = rotary_embedding_dim // 2 or cos.shape[1]
    control.check(sizes.less_equal(pairs, cos.shape[1]), "the cache has under {0} angles", pairs)
    cos, sin = (
        ops.gather(ops.narrow(each, 1, 0, pairs), position_ids)
        for each in (cos, ops.require_shape(sin, cos.shape))
    )
    heads = num_heads if rotary_embedding_dim else x.shape[-1] // (2 * pairs)
    return rotary_embedding(
        x, cos, sin, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=2 * pairs
    )


def _cache(past: Value | None, new: Value, start: Value, capacity: Size) -> Value:
    """`past` up to each batch entry's `start`, then `new`, then zeros."""
    batch, heads, length, size = new.shape
    place = ops.iota((1, 1, capacity, 1), 2).astype(I32) - start
    row = ops.clamp(place, 0, ops.from_size(length - 1, I32))
    entry, head = ops.iota((batch, 1, 1), 0), ops.iota((1, heads, 1), 1)
    fresh = ops.gather(new, entry, head, ops.squeeze(row, [3]))
    fresh = ops.where(ops.equal(place, row), fresh, 0)
    if past is None:
        return fresh
    past = ops.require_shape(past, (batch, heads, past.shape[2], size), "a size of the cache")
    old = ops.pad_to(past, 2, capacity)
    return ops.where(place < 0, old, fresh)


@converts("GroupQueryAttention", domain=DOMAIN)
def group_query_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Static,
    cos: Value | None,
    sin: Value | None,
    position_ids: Value | None,
    attention_bias: Value | None,
    head_sink: Value | None,
    k_scale: Value | None,
    v_scale: Value | None,
    q_norm: Value | None,
    k_norm: Value | None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float | None = None,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> tuple[Value, Value, Value]:
    plain = k_quant_type == v_quant_type == "NONE" and not sliding_window_cache
    require(plain, "a quantised or sliding cache is not supported")
    require(not qk_output, "qk_output is not supported")
    heads = (num_heads, kv_num_heads, kv_num_heads)
    if k is None or v is None:
        q, k, v = split_into(split_heads(q, sum(heads)), 1, heads)
    else:
        q, k, v = map(split_heads, (q, k, v), heads)
    q = _normalized(q, q_norm, q_norm_epsilon or qk_norm_epsilon)
    k = _normalized(k, k_norm, k_norm_epsilon or qk_norm_epsilon)

    (total,), (batch, _, length, _) = total_length, q.shape
    ends = per_batch(ops.reshape(last_positions, [batch])) + 1
    # A first prompt starts at zero, even where padding makes it end early.
    is_first = ops.from_size(sizes.equal(total, length), BOOL)
    start = ops.where(is_first, 0, ends - ops.from_size(length, I32))
    fits = ops.reduce((start >= 0) & (ends <= ops.from_size(total, I32)), "min", [0])
    control.check(ops.to_sizes(fits)[0], "seqlens_k does not fit {0} of {1} tokens", length, total)
    if do_rotary:
        require(cos is not None and sin is not None, "do_rotary needs cos_cache and sin_cache")
        assert cos is not None and sin is not None
        if position_ids is None:
            position_ids = ops.reshape(start + positions(length, 2), (batch, length))
        cos, sin = ops.gather(cos, position_ids), ops.gather(sin, position_ids)
        q, k = (rotate(x, cos, sin, rotary_interleaved) for x in (q, k))
    capacity = ops.name_size(sizes.maximum(total, 0 if past_key is None else past_key.shape[2]))
    present = _cache(past_key, k, start, capacity), _cache(past_value, v, start, capacity)

    # A sink is one more key, of zeros, with its own bias and a value of zero.
    sinks = int(head_sink is not None or smooth_softmax == 1)
    total = ops.name_size(total)
    k, v = (ops.pad_axis(ops.narrow(x, 2, 0, total), 2, 0, sinks) for x in present)
    scores = Scores(q, k, scale, softcap)
    scores.restrict(positions(total + sinks, 3) < ends)
    scores.restrict_to_window(start, local_window_size - 1, 0 if causal else -1)
    if attention_bias is not None:
        scores.add(ops.pad_to(attention_bias, 3, total + sinks))
    if sinks:
        is_sink = ops.equal(positions(total + 1, 3), ops.from_size(total, I32))
        logit = 0 if head_sink is None else ops.widen(ops.reshape(head_sink, (num_heads, 1, 1)))
        scores.keep |= is_sink
        scores.bias = ops.where(is_sink, logit, scores.bias)
    return join_heads(scores.attend(v)), *present


def _normalized(x: Value, weight: Value | None, epsilon: float) -> Value:
    if weight is None:
        return x
    return ops.widened(composites.rms_norm, x, axes=(3,), epsilon=epsilon) * weight

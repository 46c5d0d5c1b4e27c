"""The attention operators of optimised transformers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.dtypes import I32, I64
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Size

from ...registry import Site, Static, converts
from ..indices import ramp, single
from ..layers.multi_head import Scores, after, join_heads, per_batch, positions, split_heads
from ..quantized.products import scaled_matmul
from ..tensors.slicing import split_into
from . import DOMAIN, plus
from .caches import Span


def _unpadded(mask: Value, scores: Scores) -> Value:
    """Where keys are not padding, from a mask or from their ends, perhaps followed by starts."""
    batch, _, length, total = scores.shape
    if mask.rank == 1:
        key = positions(total, 3)
        # Starts that are left out are zero. The longest form holds offsets that only CUDA reads.
        has_starts = sizes.equal(mask.count, 2 * batch)
        others = (sizes.equal(mask.count, count) for count in (batch, 3 * batch + 2))
        fits = reduce(sizes.maximum, others, has_starts)
        control.check(fits, "{0} key positions do not fit a batch of {1}", mask.count, batch)
        ends, starts = split_into(ops.pad_to(mask, 0, 2 * batch), 0, [batch, batch])
        starts *= ops.from_size(has_starts, starts.dtype)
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
    past_length: Static | None,
    beams: Value | None,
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
    if past_length and past_key and past_value:
        past = ops.name_size(single(past_length))
        present = _overwritten(past_key, k, past), _overwritten(past_value, v, past)
        k, v = (ops.narrow(x, 2, 0, past + k.shape[2]) for x in present)
        if beams:
            k, v = (_from_beams(x, beams, past, q.shape[2]) for x in (k, v))
    else:
        past = 0 if past_key is None else past_key.shape[2]
        present = k, v = after(past_key, k), after(past_value, v)
    scores = Scores(q, k, scale)
    # One query sees every key, as it does in ONNX Runtime.
    start = sizes.select(sizes.equal(q.shape[2], 1), k.shape[2], past)
    _mask(scores, mask, mask_filter_value, unidirectional, start)
    scores.add(attention_bias)
    results = (join_heads(scores.attend(v)), *present)
    if not node.wants(3):
        return results
    return *results, scores.masked(float(np.finfo(np.float32).min)).astype(q.dtype)


def _overwritten(cache: Value, new: Value, start: Size) -> Value:
    end, capacity = start + new.shape[2], cache.shape[2]
    control.check(
        sizes.less_equal(end, capacity), "{0} keys overflow a cache of {1}", end, capacity
    )
    first, last, count = (ops.from_size(size, I32) for size in (start, end, new.shape[2]))
    return Span(first, last, count, is_padded=False).written(cache, new, capacity, clear=False)


def _from_beams(cache: Value, beams: Value, past: Size, queries: Size) -> Value:
    """A lone query reads each past position from the beam that `beams` names for it."""
    (batch, heads, total, _), width = cache.shape, beams.shape[1]
    control.check(
        sizes.less_equal(past, beams.shape[2]), "cache_indirection is under {0} long", past
    )
    named = ops.reshape(ops.pad_to(beams, 2, total), (batch, 1, total)).astype(I64)
    entry, place = ramp(batch, 0, 3), ramp(total, 2, 3)
    first = entry / ops.from_size(width) * ops.from_size(width)
    redirected = place < ops.from_size(past * sizes.equal(queries, 1))
    return ops.gather(cache, ops.where(redirected, first + named, entry), ramp(heads, 1, 3), place)


@converts("DecoderMaskedMultiHeadAttention", domain=DOMAIN)
def decoder_masked_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    mask: Value | None,
    attention_bias: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    past_length: Static | None,
    beam_width: Value | None,
    beams: Value | None,
    bias: Value | None,
    *,
    output_qk: int = 0,
    past_present_share_buffer: int = 0,
    node: Site,
    **attributes: Any,
) -> tuple[Value, ...]:
    """The width of a beam is that of `beams`. The cache is laid out as on ONNX Runtime's CPU."""
    if k is None:
        q, k, v = split_into(q, 2, [q.shape[2] // 3] * 3)
    past = past_key, past_value, past_length, beams
    return multi_head_attention(q, k, v, bias, mask, attention_bias, *past, node=node, **attributes)

"""Attention and rotary embedding."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from onnxkiln_passes.ir import composites, control, ops, sizes
from onnxkiln_passes.ir.dtypes import BOOL, F64, I32
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.primitives import put

from ...reading.tensors import dtype_of
from ...registry import Site, converts
from .multi_head import Scores, after, join_heads, per_batch, positions, rotate, split_heads


@converts("Attention", since=23)
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    key_lengths: Value | None = None,
    *,
    node: Site,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Value, ...]:
    require((past_key is None) == (past_value is None), "past_key and past_value go together")
    require(qk_matmul_output_mode in range(4), "qk_matmul_output_mode is 0, 1, 2 or 3")
    dtype, joined = q.dtype, q.rank == 3
    if joined:
        q, k, v = map(split_heads, (q, k, v), (q_num_heads, kv_num_heads, kv_num_heads))
    present = k, v = after(past_key, k), after(past_value, v)
    if key_lengths is not None and not node.wants(3):
        k, v = _used_rows(k, v, key_lengths)
    wide = F64 if softmax_precision and dtype_of(softmax_precision) is F64 else dtype
    scores = Scores(q.astype(wide), k.astype(wide), scale, max(softcap, 0.0))
    if mask is not None:
        mask = ops.reshape(mask, mask.shape or [1])
        if mask.dtype is BOOL:
            scores.restrict(ops.pad_to(mask, -1, k.shape[2], False))
        else:
            scores.add(ops.pad_to(mask.astype(scores.q.dtype), -1, k.shape[2], -math.inf))
    start = ops.from_size(0 if past_key is None else past_key.shape[2], I32)
    if key_lengths is not None:
        scores.restrict(positions(k.shape[2], 3) < per_batch(key_lengths))
        start = per_batch(key_lengths) - ops.from_size(q.shape[2], I32)
    scores.restrict_to_window(start, left_window_size, 0 if is_causal else right_window_size)

    def seeing(x: Value) -> Value:
        may_be_blind = mask is not None or key_lengths is not None or left_window_size >= 0
        return ops.where(scores.blind_rows(), 0, x) if may_be_blind else x

    y = seeing(scores.attend(v)).astype(dtype)
    results = (join_heads(y) if joined else y, *present)
    if not node.wants(3):
        return results
    weights = lambda: seeing(composites.softmax(scores.masked(), axis=3))
    stage = (scores.scaled, scores.capped, scores.masked, weights)[qk_matmul_output_mode]
    return *results, stage().astype(dtype)


def _used_rows(k: Value, v: Value, lengths: Value) -> list[Value]:
    """Of a cache with room to spare, so that the cost follows the longest entry."""
    (longest,) = ops.to_sizes(ops.reduce(per_batch(lengths), "max", [0]))
    used = ops.name_size(sizes.clamp(longest, 0, k.shape[2]))
    v = ops.require_shape(v, put(v.shape, 2, k.shape[2]), "a size of the values")
    return [ops.narrow(x, 2, 0, used) for x in (k, v)]


@converts("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    q: Value,
    k: Value,
    v: Value,
    *,
    scale: float | None = None,
    score_mod: Callable[[Value], Sequence[Value]] | None = None,
    prob_mod: Callable[[Value], Sequence[Value]] | None = None,
    softmax_precision: int = 0,
) -> Value:
    precision = dtype_of(softmax_precision) if softmax_precision else ops.widen(q).dtype
    wide = F64 if precision is F64 else q.dtype
    scores = Scores(q.astype(wide), k.astype(wide), scale)
    if not score_mod and not prob_mod:
        return scores.attend(v).astype(q.dtype)
    logits = scores.scaled().astype(precision)
    (logits,) = score_mod(logits) if score_mod else [logits]
    weights = ops.widened(composites.softmax, ops.require_shape(logits, scores.shape), axis=3)
    (weights,) = prob_mod(weights) if prob_mod else [weights]
    return scores.weigh(ops.require_shape(weights, scores.shape), v).astype(q.dtype)


@converts("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: sizes.Size = 0,
    rotary_embedding_dim: sizes.Size = 0,
) -> Value:
    heads = split_heads(x, num_heads) if x.rank == 3 else x
    require(heads.rank == 4, "the input must have 3 or 4 axes")
    width = rotary_embedding_dim or heads.shape[3]
    control.check(
        sizes.less_equal(width, heads.shape[3]), "cannot rotate {0} of {1}", width, heads.shape[3]
    )
    if position_ids is not None:
        cos, sin = ops.gather(cos, position_ids), ops.gather(sin, position_ids)
    require(cos.rank == 3, "the angles must come as [batch, length, pairs]")
    cos, sin = (
        ops.require_shape(c, (*cos.shape[:2], width // 2), "a cache size") for c in (cos, sin)
    )
    rotated = rotate(heads, cos, sin, interleaved)
    return join_heads(rotated) if x.rank == 3 else rotated

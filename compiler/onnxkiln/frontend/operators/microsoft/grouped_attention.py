"""Attention whose heads share keys, with the cache and the rotary embedding built in."""

from __future__ import annotations

from dataclasses import replace

from onnxkiln_passes.ir import composites, control, ops, sizes
from onnxkiln_passes.ir.dtypes import BOOL, I32
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.primitives import put
from onnxkiln_passes.ir.sizes import Size
from onnxkiln_runtime.errors import Unsupported

from ...control import flow
from ...registry import Site, Static, converts
from ..indices import ramp
from ..layers.multi_head import Scores, join_heads, per_batch, positions, rotate
from . import DOMAIN
from .caches import Span, Storage, angles_at, grouped_heads


def _normalized(x: Value, weight: Value | None, epsilon: float) -> Value:
    if weight is None:
        return x
    return ops.widened(composites.rms_norm, x, axes=(3,), epsilon=epsilon) * weight


def _rotary_places(span: Span, length: Size, total: Size, given: Value | None) -> Value:
    """[batch, length]. A first prompt counts on from the first position that is given."""
    places = span.places(length)
    if given:
        given = ops.require_shape(given, (places.shape[0], given.shape[1]), "the batch size")
        needed = sizes.select(sizes.equal(total, length), sizes.minimum(length, 1), length)
        enough = sizes.less_equal(needed, given.shape[1])
        control.check(enough, "{0} positions do not cover {1} tokens", given.shape[1], length)
        places = ops.pad_to(given, 1, length)
    if span.is_padded:  # Padding may lie beyond the table of angles.
        return ops.where(ramp(length).astype(I32) < ops.squeeze(span.count, [2, 3]), places, 0)
    if not given:
        return places
    first = ops.pad_to(ops.reshape(given, [given.count]), 0, 1)
    return ops.where(ops.from_size(sizes.equal(total, length), BOOL), first + ramp(length), places)


class _Sliding:
    """A cache that drops its oldest tokens, all its slack at once.

    A step works on a longer cache, in positions that count from its first row.
    """

    def __init__(self, span: Span, held: Size, length: Size, window: int) -> None:
        require(window > 0, "a sliding cache needs a local_window_size")
        message = "a cache of {0} cannot hold a window of {1}"
        control.check(sizes.less_equal(window, held), message, held, window)
        slack, full = ops.from_size(held - window + 1, I32), ops.from_size(held, I32)
        self._before, self._after = (
            (ops.maximum(tokens - full, 0) + slack - 1) / slack * slack
            for tokens in (span.start, span.end)
        )
        self._held, self.capacity = held, ops.name_size(held + length)
        self.span = replace(span, start=span.start - self._before, end=span.end - self._before)

    def columns_of(self, bias: Value) -> Value:
        last = ops.from_size(bias.shape[3] - 1, I32)
        columns = ops.minimum(positions(self.capacity, 3) + self._before, last)
        return ops.take_along_axis(
            ops.expand(bias, self._before.shape), ops.expand(columns, (*bias.shape[1:3], 1)), 3
        )

    def kept(self, cache: Value) -> Value:
        rows = positions(self._held, 2) + self._after - self._before
        rows = ops.minimum(rows, ops.from_size(self.capacity - 1, I32))
        entry, head = (ramp(cache.shape[axis], axis, 3) for axis in (0, 1))
        return ops.gather(cache, entry, head, ops.squeeze(rows, [3]))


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
    bias: Value | None,
    head_sink: Value | None,
    k_scale: Value | None,
    v_scale: Value | None,
    q_norm: Value | None,
    k_norm: Value | None,
    query_lengths: Value | None,
    *,
    node: Site,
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
) -> tuple[Value, ...]:
    require(qk_output in range(3), "qk_output is 0, 1 or 2")
    if qk_output and sliding_window_cache:
        raise Unsupported("qk_output is not supported with a sliding cache")
    q, k, v = grouped_heads(q, k, v, num_heads, kv_num_heads)
    (total,), (batch, _, length, _) = total_length, q.shape
    ends = per_batch(ops.reshape(last_positions, [batch])) + 1
    counts = query_lengths and per_batch(ops.reshape(query_lengths, [batch]))
    span = Span.of(ends, length, total, counts)
    q = _normalized(q, q_norm, q_norm_epsilon or qk_norm_epsilon)
    k = _normalized(k, k_norm, k_norm_epsilon or qk_norm_epsilon)
    places = _rotary_places(span, length, total, position_ids) if do_rotary else None
    angles = places and angles_at(cos, sin, places)

    def rotated(x: Value) -> Value:
        return rotate(x, *angles, rotary_interleaved) if angles else x

    pasts, held = (past_key, past_value), past_key.shape[2] if past_key else 0
    storages = [
        Storage.of(kind, factor, kv_cache_bit_width, past, new)
        for kind, factor, past, new in zip(
            (k_quant_type, v_quant_type), (k_scale, v_scale), pasts, (k, v)
        )
    ]
    sliding = _Sliding(span, held, length, local_window_size) if sliding_window_cache else None
    if sliding:
        span, bias = sliding.span, bias and sliding.columns_of(bias)
        visible = capacity = sliding.capacity
    else:
        visible, capacity = ops.name_size(total), ops.name_size(sizes.maximum(total, held))

    def appended() -> list[Value]:
        key, value = (
            ops.require_shape(x, put(x.shape, 2, length), "the number of keys") for x in (k, v)
        )
        news = (storage.encoded(x) for storage, x in zip(storages, (rotated(key), value)))
        return [span.written(past, new, capacity) for past, new in zip(pasts, news)]

    def borrowed() -> list[Value]:
        """A layer with no keys of its own reads another's cache."""
        require(past_key and past_value, "with no new keys, there must be a past")
        filled = positions(capacity, 2) < span.end
        return [ops.where(filled, ops.pad_to(past, 2, capacity), 0) for past in pasts if past]

    has_keys = 1 if k.shape[2] == length or not past_key else sizes.less(0, k.shape[2])
    chosen = flow.choose(flow.either(has_keys, appended, borrowed))
    caches = [x for x in chosen if isinstance(x, Value)]
    keys, values = (s.decoded(ops.narrow(x, 2, 0, visible)) for s, x in zip(storages, caches))

    # A sink is one more key, of zeros, with its own bias and a value of zero.
    sinks = int(head_sink is not None or smooth_softmax == 1)
    scores = Scores(rotated(q), ops.pad_axis(keys, 2, 0, sinks), scale, softcap)
    scores.restrict(positions(visible + sinks, 3) < span.end)
    scores.restrict_to_window(span.start, local_window_size - 1, 0 if causal else -1)
    scores.add(bias and ops.pad_to(bias, 3, visible + sinks))
    if sinks:
        is_sink = ops.equal(positions(visible + 1, 3), ops.from_size(visible, I32))
        logit = 0 if head_sink is None else ops.widen(ops.reshape(head_sink, (num_heads, 1, 1)))
        scores.keep |= is_sink
        scores.bias = ops.where(is_sink, logit, scores.bias)
    y = scores.attend(ops.pad_axis(span.blanked(ops.widen(values)), 2, 0, sinks))
    y = ops.where(positions(length, 2) < counts, y, 0) if counts else y
    caches = list(map(sliding.kept, caches)) if sliding else caches
    if not node.wants(3):
        return join_heads(y), *caches
    require(qk_output, "the fourth output needs qk_output")
    shown = scores.masked(0) if qk_output == 1 else composites.softmax(scores.masked(), axis=3)
    return join_heads(y), *caches, ops.demote(ops.narrow(shown, 3, 0, visible), q.dtype)

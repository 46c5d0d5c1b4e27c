"""Causal attention to chosen blocks of keys."""

from __future__ import annotations

from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.dtypes import BOOL, I32
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value

from ...registry import Static, converts
from ..indices import ramp, single
from ..layers.multi_head import Scores, join_heads, per_batch, positions, rotate
from . import DOMAIN
from .blocked import precomputed
from .caches import Span, angles_at, grouped_heads


def _block_mask(row_starts: Value, columns: Value) -> Value:
    """[layouts, blocks, blocks + 1] from compressed rows. Padding lands in the spare column."""
    (layouts, blocks), entries = (row_starts.shape[0], row_starts.shape[1] - 1), columns.shape[1]
    layout, row_ends = ramp(layouts, 0, 2), ops.narrow(row_starts, 1, 1, blocks)
    ones = ops.full(row_ends.shape, 1, I32)
    steps = ops.scatter(
        ops.full((layouts, entries + 1), 0, I32), ones, layout, row_ends, combine="add"
    )
    rows = ops.narrow(ops.cumulate(steps, "add", 1), 1, 0, entries)
    spare = ops.from_size(blocks, I32)
    rows, columns = ops.where(rows < spare, rows, 0), ops.where(rows < spare, columns, spare)
    nothing = ops.full((layouts, blocks, blocks + 1), False, BOOL)
    return precomputed(
        ops.scatter(nothing, ops.full(rows.shape, True, BOOL), layout, rows, columns)
    )


@converts("SparseAttention", domain=DOMAIN)
def sparse_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    past_key: Value,
    past_value: Value,
    row_starts: Value,
    columns: Value,
    total_length: Static,
    key_lengths: Value,
    cos: Value | None,
    sin: Value | None,
    *,
    num_heads: int,
    kv_num_heads: int,
    sparse_block_size: int,
    scale: float | None = None,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
) -> tuple[Value, ...]:
    require(sparse_block_size > 0, "sparse_block_size must be positive")
    q, k, v = grouped_heads(q, k, v, num_heads, kv_num_heads)
    (batch, _, length, _), capacity = q.shape, past_key.shape[2]
    total = ops.name_size(single(total_length))
    control.check(
        sizes.less_equal(total, capacity), "{0} keys overflow a cache of {1}", total, capacity
    )
    span = Span.of(per_batch(ops.reshape(key_lengths, [batch])), length, total)
    if do_rotary:
        angles = angles_at(cos, sin, span.places(length))
        q, k = (rotate(x, *angles, rotary_interleaved) for x in (q, k))
    caches = [
        span.written(*pair, capacity, clear=False) for pair in ((past_key, k), (past_value, v))
    ]
    keys, values = (ops.narrow(x, 2, 0, total) for x in caches)
    scores = Scores(q, keys, scale)
    scores.restrict(positions(total, 3) < span.end)
    scores.restrict_to_window(span.start, beyond=0)
    layout = ops.apply("rem", ramp(num_heads, 1, 4), ops.from_size(row_starts.shape[0]))
    blocks = (
        x / sparse_block_size for x in (span.start + positions(length, 2), positions(total, 3))
    )
    scores.restrict(ops.gather(_block_mask(row_starts, columns), layout, *blocks))
    return join_heads(scores.attend(span.blanked(ops.widen(values)))), *caches

"""Rotary embeddings that look their angles up by position."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_runtime.errors import Unsupported

from ...registry import converts
from ..indices import ramp
from ..layers.attention import rotary_embedding
from . import DOMAIN


@converts("MRotaryEmbedding", domain=DOMAIN)
def multimodal_rotary_embedding(
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Value:
    """Each pair turns by a token's position in time, height or width."""
    require(len(mrope_section) == 3 and min(mrope_section) >= 0, "mrope_section holds 3 sizes")
    require(mrope_layout in (0, 1), "mrope_layout is 0 or 1")
    require(position_ids.rank == 3, "position_ids must be [3, batch, length]")
    pairs = sum(mrope_section)
    control.check(sizes.less_equal(pairs, cos.shape[1]), "the cache has under {0} angles", pairs)
    if mrope_layout:
        turn, stream = np.divmod(np.arange(pairs), 3)
        streams = np.where(turn < np.take(mrope_section, stream), stream, 0)
    else:
        streams = np.repeat(range(3), mrope_section)
    places = ops.move_axis(ops.gather(position_ids, ops.constant(streams)), 0, -1)
    cos, sin = (ops.gather(each, places, ramp(pairs)) * scale for each in (cos, sin))
    sizing = {"num_heads": num_heads, "rotary_embedding_dim": rotary_embedding_dim}
    return rotary_embedding(x, cos, sin, None, interleaved=interleaved, **sizing)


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
    if scale != 1:
        raise Unsupported("a scale is not supported")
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

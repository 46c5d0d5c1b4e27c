"""Linear attention: a matrix of state that each token decays, adds to and reads."""

from __future__ import annotations

from functools import partial

import numpy as np

from . import sizes
from .dtypes import F32, Array
from .errors import require
from .graph import Type, Value
from .op import Irregular


def _linear_attention(
    q: Array, k: Array, v: Array, kept: Array, rate: Array, state: Array, *, retrieves: bool
) -> Array:
    batch, length, heads, _ = v.shape
    q, k = (np.repeat(x, max(heads // x.shape[2], 1), 2) for x in (q, k))
    kept, rate = (np.broadcast_to(x, (batch, length, heads, x.shape[3])) for x in (kept, rate))
    outputs = []
    with np.errstate(all="ignore"):
        for t in range(length):
            state, key, news = state * kept[:, t, ..., None], k[:, t, :, None], v[:, t, :, None]
            if retrieves:
                news = rate[:, t, :, None] * (news - key @ state)
            state = state + key.mT * news
            outputs.append(q[:, t].reshape(batch, heads, q.shape[2] // heads, q.shape[3]) @ state)
    return np.concatenate([state, *outputs], 2)


@partial(Irregular, numpy=_linear_attention)
def linear_attention(
    q: Value, k: Value, v: Value, kept: Value, rate: Value, state: Value, *, retrieves: bool
) -> Type:
    """For each head: the rows of its last state, then a row for each token and each of its queries.

    `state` is [batch, heads, key size, value size], and the rest are [batch, length, heads, size].
    Neighbouring heads may share a query or a key. `kept` and `rate` broadcast. With `retrieves`,
    a token adds only the share `rate` of what the state lacks of its value.
    """
    operands = (q, k, v, kept, rate, state)
    require(all(x.dtype is F32 and x.rank == 4 for x in operands), "it takes float32 of 4 axes")
    batch, heads, depth, width = state.shape
    queries = sizes.maximum(q.shape[2] // heads, 1)
    return Type(F32, (batch, heads, depth + v.shape[1] * queries, width))

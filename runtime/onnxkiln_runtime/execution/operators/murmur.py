"""MurmurHash3's 32-bit x86 variant, on tensors of uint32: NumPy's, or the compiler's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..ports import Array


def _rotated(x: Any, bits: int) -> Any:
    return x << bits | x >> 32 - bits


def murmur(words: Iterable[Any], length: int, state: Any) -> Any:
    """Hashes keys of `length` bytes, whose last word is padded with zeros, from a seed."""
    for position, word in enumerate(words):
        state = state ^ _rotated(word * 0xCC9E2D51, 15) * 0x1B873593
        if position < length // 4:
            state = _rotated(state, 13) * 5 + 0xE6546B64
    state = state ^ length
    state = (state ^ state >> 16) * 0x85EBCA6B
    state = (state ^ state >> 13) * 0xC2B2AE35
    return state ^ state >> 16


def hash_strings(x: Array, *, seed: int) -> list[Array]:
    """Strings of one length are hashed together."""
    keys = [text.encode() for text in x.flat]
    by_length = defaultdict(list)
    for position, key in enumerate(keys):
        by_length[len(key)].append(position)
    hashes = np.empty(len(keys), np.uint32)
    for length, positions in by_length.items():
        padded = b"".join(keys[position] + bytes(-length % 4) for position in positions)
        words = np.frombuffer(padded, "<u4").reshape(len(positions), -(-length // 4))
        hashes[positions] = murmur(words.T, length, np.full(len(positions), seed, np.uint32))
    return [hashes.reshape(x.shape)]

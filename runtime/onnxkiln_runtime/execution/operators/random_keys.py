"""The host step of a random operator. Generated code expands its key into a whole tensor."""

from __future__ import annotations

import os
from hashlib import blake2b
from itertools import count
from typing import Any

import numpy as np


class RandomKeys:
    """A new key on each call. With a seed, every session gives the same sequence of them."""

    def __init__(self, step: int, default_seed: int | None = None) -> None:
        self._calls = count()
        self._default = None if default_seed is None else f"{default_seed} {step}"

    def __call__(self, *, seed: int | None) -> np.ndarray[Any, Any]:
        source = self._default if seed is None else seed
        if source is None:
            return np.frombuffer(os.urandom(8), "<u4")
        digest = blake2b(f"{source} {next(self._calls)}".encode(), digest_size=8).digest()
        return np.frombuffer(digest, "<u4")

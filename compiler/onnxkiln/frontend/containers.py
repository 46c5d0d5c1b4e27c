"""The values of a graph that are not tensors, and the tensors that stand for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxkiln_passes.ir.graph import Value


@dataclass(frozen=True)
class Map:
    """An input: two vectors of one length."""

    keys: Value
    values: Value


@dataclass(frozen=True)
class ZipMap:
    """An output: one dictionary for each row of float32 `scores`."""

    scores: Value
    labels: Sequence[int | str]

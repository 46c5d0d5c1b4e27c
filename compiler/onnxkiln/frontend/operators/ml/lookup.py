"""Finds values among constant keys. Strings are compared by their handles, as integers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxkiln_passes.ir import ops
from onnxkiln_passes.ir.dtypes import F64, I32, I64, STRING, Array
from onnxkiln_passes.ir.graph import Value

from ...registry import Site


def _comparable(x: Value) -> Value:
    """Integers that are equal where the values are, with NaN equal to NaN."""
    if not x.dtype.is_float:
        return x.bitcast(I64) if x.dtype is STRING else x.astype(I64)
    x = x.astype(F64)
    return ops.where(x.apply("isnan", x), -1, ops.where(ops.equal(x, 0), 0, x.bitcast(I64)))


def _comparable_array(keys: Array) -> Array:
    if keys.dtype.kind != "f":
        return keys.astype(np.int64)
    return np.where(np.isnan(keys), -1, (keys.astype(np.float64) + 0.0).view(np.int64))


def find(x: Value, keys: Array) -> Value:
    """Where each element last is among the keys, or their count if nowhere. A binary search."""
    if not len(keys):
        return ops.full(x.shape, 0, I32)
    distinct, from_end = np.unique(_comparable_array(keys)[::-1], return_index=True)
    levels = (len(distinct) - 1).bit_length()
    table, places = (
        ops.constant(np.pad(column, (0, 2**levels - len(distinct)), "edge"))
        for column in (distinct, (len(keys) - 1 - from_end).astype(np.int32))
    )
    x, at = _comparable(x), ops.constant(0, I32)
    for level in reversed(range(levels)):
        further = at + 2**level
        at = ops.where(ops.gather(table, further) <= x, further, at)
    return ops.where(ops.equal(ops.gather(table, at), x), ops.gather(places, at), len(keys))


def table_of(node: Site, strings: Sequence[str], integers: Sequence[int]) -> Value:
    """Whichever of two attributes is given."""
    return node.strings.constant(strings) if strings else ops.constant(integers, I64)


def data_of(constant: Value) -> Array:
    assert constant.data is not None
    return constant.data.ravel()

"""The primitives that no index formula defines: each has a type rule and NumPy code."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .dtypes import BOOL, I64, Array
from .errors import require
from .evaluate import wrap
from .graph import Type, Value
from .op import Irregular
from .primitives import common_shape
from .scalars import SCALARS, result_type
from .sizes import Size


def _with_numpy(numpy: Callable[..., Array]) -> Callable[[Callable[..., Type]], Irregular]:
    return partial(Irregular, numpy=numpy)


def _scatter(x: Array, updates: Array, *indices: Array, axis: int, combine: str | None) -> Array:
    result = np.array(x)
    place = (slice(None),) * axis + tuple(map(wrap, indices, x.shape[axis:]))
    if combine is None:
        result[place] = updates
    else:
        ufunc: Any = SCALARS[combine].numpy
        with np.errstate(all="ignore"):
            ufunc.at(result, place, updates)
    return result


@_with_numpy(_scatter)
def scatter(x: Value, updates: Value, *indices: Value, axis: int, combine: str | None) -> Type:
    """`x`, with `updates` written in order (or combined) where `gather` would read."""
    picks = common_shape(*(i.shape for i in indices))
    expected = Type(x.dtype, (*x.shape[:axis], *picks, *x.shape[axis + len(indices) :]))
    require(all(i.dtype.is_integer for i in indices), "indices are integers")
    require(updates.type == expected, f"the updates are {updates.type}, not {expected}")
    return x.type


def _cumulate(x: Array, *, combine: str, axis: int) -> Array:
    ufunc: Any = SCALARS[combine].numpy
    with np.errstate(all="ignore"):
        return np.asarray(ufunc.accumulate(x, axis, x.dtype))


@_with_numpy(_cumulate)
def cumulate(x: Value, *, combine: str, axis: int) -> Type:
    """The inclusive running add, mul, max or min."""
    result_type(combine, [x.dtype] * 2)
    return x.type


def _sort(x: Array, *, count: int, descending: bool) -> Array:
    if descending:
        from_end = np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
        return np.asarray(x.shape[-1] - 1 - from_end[..., :count])
    return np.argsort(x, kind="stable")[..., :count]


@_with_numpy(_sort)
def sort(x: Value, *, count: Size, descending: bool) -> Type:
    """Where the first `count` elements in sorted order are, along the last axis.

    Ties keep their order, and NaN is the largest. `count` is at most the axis's size.
    """
    result_type("less", [x.dtype] * 2)
    return Type(I64, (*x.shape[:-1], count))


@_with_numpy(lambda x, count: np.flatnonzero(x))
def nonzero(x: Value, *, count: Size) -> Type:
    """Where a vector is true. `count` is how often it is."""
    require(x.dtype is BOOL and x.rank == 1, f"nonzero takes a bool vector, not {x.type}")
    return Type(I64, (count,))

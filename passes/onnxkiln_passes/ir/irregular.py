"""The primitives that no index formula defines: each has a type rule and NumPy code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from .dtypes import BOOL, F32, I64, Array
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


def intersection_over_union(
    a: Sequence[Any], b: Sequence[Any], maximum: Callable[..., Any], minimum: Callable[..., Any]
) -> Any:
    """Of boxes, each as the coordinates of its low corner and then of its high one."""

    def area(box: Sequence[Any]) -> Any:
        return (box[2] - box[0]) * (box[3] - box[1])

    low = list(map(maximum, a[:2], b[:2]))
    shared = area([*low, *map(maximum, low, map(minimum, a[2:], b[2:]))])
    return shared / (area(a) + area(b) - shared)


def _suppress(boxes: Array, scores: Array, allowed: Array, *floor: Array, most: int) -> Array:
    taken = np.full((*scores.shape[:2], most), -1)
    for image, label in np.ndindex(taken.shape[:2]):
        own = scores[image, label]
        left = _sort(own, count=len(own), descending=True)
        left = left[own[left] > floor[0]] if floor else left
        for slot in range(most):
            if not len(left):
                break
            taken[image, label, slot], left = left[0], left[1:]
            best, others = boxes[image, taken[image, label, slot]], boxes[image, left].T
            with np.errstate(all="ignore"):
                overlap = intersection_over_union(list(best), list(others), np.maximum, np.minimum)
            left = left[~(overlap > allowed)]
    return taken


@_with_numpy(_suppress)
def suppress(boxes: Value, scores: Value, allowed: Value, *floor: Value, most: Size) -> Type:
    """For each image and class, the first `most` boxes that are taken, and then -1.

    `boxes` is [batch, count, 4] and `scores` [batch, classes, count]. In descending order of score,
    a box is taken unless it overlaps a taken one by more than `allowed`. With a `floor`, only
    scores above that count.
    """
    batch, classes, count = scores.shape
    wanted = [(batch, count, 4), scores.shape, (), *[()] * len(floor)]
    found = [x.type for x in (boxes, scores, allowed, *floor)]
    require(found == [Type(F32, shape) for shape in wanted], f"cannot suppress with {found}")
    return Type(I64, (batch, classes, most))

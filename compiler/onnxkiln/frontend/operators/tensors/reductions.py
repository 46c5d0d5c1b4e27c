"""Operators that combine the elements along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from onnxkiln_passes.ir import ops, sizes
from onnxkiln_passes.ir.dtypes import I32, I64
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Shape

from ...registry import Static, converts
from ..indices import flip, known, marks, on_axis, ramp, single
from .arithmetic import as_float, like
from .shapes import without_axes

Reducer: TypeAlias = Callable[[Value, Sequence[int]], Value]


def sum_over(x: Value, axes: Sequence[int]) -> Value:
    return ops.reduce(x, "add", axes)


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    wide = as_float(x)
    peak = ops.reduce(wide, "max", axes)
    peak = ops.where(abs(peak) < math.inf, peak, 0)
    return like(ops.log(sum_over(ops.exp(wide - peak), axes)) + peak, x)


def _l2(x: Value, axes: Sequence[int]) -> Value:
    wide = as_float(x)
    return like(ops.sqrt(sum_over(wide * wide, axes)), x)


def _mean(x: Value, axes: Sequence[int]) -> Value:
    """Zero for no elements. A mean of integers is truncated, and its sum never wraps."""
    if not x.dtype.is_integer:
        return ops.mean(x, axes)
    wide = x if x.dtype.itemsize == 8 else x.astype(I64)
    count = ops.from_size(ops.mean_divisor(x, axes), wide.dtype)
    if x.dtype.itemsize < 8:
        return (sum_over(wide, axes) / count).astype(x.dtype)
    rests = sum_over(ops.apply("rem", x, count), axes)
    whole, rest = sum_over(x / count, axes) + rests / count, ops.apply("rem", rests, count)
    if x.dtype.kind == "uint":
        return whole
    return whole + ((whole < 0) & (rest > 0)).astype(I64) - ((whole > 0) & (rest < 0)).astype(I64)


_REDUCERS: dict[str, Reducer] = {
    "ReduceL1": lambda x, axes: sum_over(abs(x), axes),
    "ReduceL2": _l2,
    "ReduceLogSum": lambda x, axes: like(ops.log(sum_over(as_float(x), axes)), x),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x, axes: ops.reduce(x, "max", axes),
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes: ops.reduce(x, "min", axes),
    "ReduceProd": lambda x, axes: ops.reduce(x, "mul", axes),
    "ReduceSum": sum_over,
    "ReduceSumSquare": lambda x, axes: sum_over(x * x, axes),
}


def _reduce(
    reducer: Reducer,
    x: Value,
    given: Static = (),
    *,
    axes: Shape = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    """The axes were an attribute before they became an input."""
    if x.rank == 0:  # PyTorch lets a scalar be reduced along axis 0, and ONNX Runtime does too.
        return reducer(x, ())
    axes = given or axes or (() if noop_with_empty_axes else tuple(range(x.rank)))
    if (numbers := known(axes)) is not None:
        result = reducer(x, numbers)
    else:
        # Each axis becomes a kept one and a reduced one, of which one has size one.
        chosen = list(zip(marks(axes, x.rank), x.shape))
        kept = [ops.name_size(sizes.select(mark, 1, size)) for mark, size in chosen]
        gone = [ops.name_size(sizes.select(mark, size, 1)) for mark, size in chosen]
        split = ops.reshape(x, [size for pair in zip(kept, gone) for size in pair])
        result = ops.reshape(reducer(split, range(1, 2 * x.rank, 2)), kept)
    return result if keepdims else without_axes(result, axes)


for _op_type, _reducer in _REDUCERS.items():
    converts(_op_type)(partial(_reduce, _reducer))


def arg_extreme(
    combine: str, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    axis = ops.normalize_axis(axis, x.rank)
    hit = ops.equal(x, ops.reduce(x, combine, [axis]))
    if x.dtype.is_float:
        hit = hit | ops.apply("isnan", x)
    counted = I32 if sizes.at_most(x.shape[axis], 2**31 - 1) else I64  # Narrow ones are faster.
    places = ramp(x.shape[axis], axis, x.rank).astype(counted)
    miss, choose = (-1, "max") if select_last_index else (counted.limits[1], "min")
    found = ops.reduce(ops.where(hit, places, miss), choose, [axis]).astype(I64)
    return found if keepdims else ops.squeeze(found, [axis])


converts("ArgMax")(partial(arg_extreme, "max"))
converts("ArgMin")(partial(arg_extreme, "min"))


def _cumulate(
    combine: str, x: Value, axis: Static, *, exclusive: int = 0, reverse: int = 0
) -> Value:
    def build(axis: int) -> Value:
        running = ops.cumulate(flip(x, axis) if reverse else x, combine, axis)
        if exclusive:
            running = ops.pad_axis(running, axis, 1, -1, int(combine == "mul"))
        return flip(running, axis) if reverse else running

    return on_axis(single(axis), x.rank, build)


converts("CumSum")(partial(_cumulate, "add"))
converts("CumProd")(partial(_cumulate, "mul"))

"""Operators that take a part of a tensor, or extend it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.dtypes import I64
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.partial_values import elements_of
from onnxkiln_passes.ir.sizes import LARGEST, Shape, Size

from ...control import flow
from ...registry import Site, Static, converts
from ...values.containers import flat
from ..indices import (
    along,
    checked_size,
    from_data,
    known,
    ramp,
    shortened,
    single,
    spread,
    wrapped,
)
from .arithmetic import floor_mod
from .constants import step_count


def _tamed(bound: Size) -> Size:
    """The same bound, far enough from int64's limits to add to."""
    if isinstance(bound, int) or from_data(bound):
        return shortened(sizes.clamp(bound, -LARGEST - 1, LARGEST), signed=True)
    return bound


def _slice_axis(x: Value, axis: int, start: Size, end: Size, step: Size, most: Size) -> Value:
    length = x.shape[axis]
    if step == 1 and start == 0 and end in (length, LARGEST):
        return x
    first, last = wrapped(start, length), wrapped(end, length)
    # Each bound is clamped only where that matters: past the other limit, nothing is read.
    forward = (
        sizes.maximum(first, 0),
        length if end in (length, LARGEST) else sizes.minimum(last, length),
    )
    backward = (
        sizes.minimum(sizes.maximum(first, 0), length - 1),
        -1 if end == -LARGEST - 1 else sizes.maximum(last, -1),
    )
    ahead = sizes.less(0, step)
    first, last = (
        shortened(sizes.select(ahead, *pair), signed=True) for pair in zip(forward, backward)
    )
    count = step_count(last - first, step)
    count = count if most == LARGEST else sizes.minimum(count, most)
    return ops.narrow(x, axis, 0 if count == 0 else first, count, 1 if count in (0, 1) else step)


def _slice(
    x: Value, starts: Shape, ends: Shape, axes: Shape = (), steps: Shape = (), longest: Shape = ()
) -> Value:
    axes = axes or tuple(range(len(starts)))
    lists = (starts, ends, steps or [1] * len(starts), longest or [LARGEST] * len(starts))
    bounds = [
        spread(axes, [_tamed(bound) for bound in given], [default] * x.rank)
        for given, default in zip(lists, (0, LARGEST, 1, LARGEST))
    ]
    for axis, bound in enumerate(zip(*bounds)):
        x = _slice_axis(x, axis, *bound)
    return x


@converts("Slice")
def slice_1(x: Value, *, starts: Shape, ends: Shape, axes: Shape = ()) -> Value:
    return _slice(x, starts, ends, axes)


@converts("Slice", since=10)
def slice_(
    x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value | flow.Choice:
    """The lists have one length, so that any of them can tell it for all."""
    lists = [v for v in (starts, ends, axes, steps) if v is not None and v.count != 0]

    def build(length: int) -> Value:
        first, last = _of_length(starts, length), _of_length(ends, length)
        places, strides = (
            ops.to_sizes(_of_length(v, length)) if v and v in lists else () for v in (axes, steps)
        )
        bounds = ops.to_sizes(first), ops.to_sizes(last)
        plain = known(places) is not None and all(stride == 1 for stride in strides)
        longest = _longest(first, last) if plain and any(map(from_data, bounds[0])) else ()
        return _slice(x, *bounds, places, strides, longest)

    if not lists:
        return x
    if fixed := [v.count for v in lists if isinstance(v.count, int)]:
        return build(fixed[0])
    lengths = range(1, x.rank + 1)
    return flow.by_size(starts.count, lengths, "the number of starts", lambda n: [build(n)])


def _of_length(values: Value, length: int) -> Value:
    return ops.require_shape(flat(values), [length], "the length of a list")


def _longest(starts: Value, ends: Value) -> Shape:
    """A bound on each axis of a slice like `v[i:i+1]`, whose result is often a list itself."""
    spans = elements_of(ends.astype(I64) - starts.astype(I64))
    return tuple(span if isinstance(span, int) and span >= 0 else LARGEST for span in spans)


def split_into(x: Value, axis: int, lengths: Sequence[Size]) -> tuple[Value, ...]:
    lengths = tuple(map(checked_size, lengths))
    total, length = sizes.total(lengths), x.shape[axis]
    control.check(sizes.equal(total, length), "the parts add up to {0}, not {1}", total, length)
    starts = accumulate((0, *lengths))
    return tuple(ops.narrow(x, axis, start, count) for start, count in zip(starts, lengths))


@converts("Split")
def split_2(x: Value, *, node: Site, axis: int = 0, split: Shape = ()) -> tuple[Value, ...]:
    return split_(x, split, node=node, axis=axis)


@converts("Split", since=13)
def split_(
    x: Value, split: Static = (), *, node: Site, axis: int = 0, num_outputs: int = 0
) -> tuple[Value, ...]:
    axis = ops.normalize_axis(axis, x.rank)
    length, count = x.shape[axis], len(node.outputs)
    require(len(split) in (0, count), f"there are {len(split)} parts for {count} outputs")
    if not split and num_outputs:
        part = sizes.ceil_divide(length, num_outputs)
        split = (*[part] * (num_outputs - 1), length - part * (num_outputs - 1))
    return split_into(x, axis, split or (length // count,) * count)


@converts("Pad")
def pad_2(x: Value, *, pads: Shape, mode: str = "constant", value: float = 0.0) -> Value:
    return pad(x, pads, ops.constant(value, x.dtype), mode=mode)


@converts("Pad", since=11)
def pad(
    x: Value, pads: Static, fill: Value | None = None, axes: Static = (), *, mode: str = "constant"
) -> Value:
    require(mode in ("constant", "edge", "reflect", "wrap"), f"{mode!r} is not a mode")
    axes = axes or tuple(range(x.rank))
    sides = [spread(axes, side, [0] * x.rank) for side in (pads[: len(axes)], pads[len(axes) :])]
    if mode == "constant":
        padded = ops.pad(x, list(zip(*sides)), 0 if fill is None or fill.count == 0 else fill)
        return ops.relabel(padded, [shortened(size) for size in padded.shape])
    for axis, (before, after) in enumerate(zip(*sides)):
        if (before, after) != (0, 0):
            x = _extend(x, axis, before, after, mode)
    return x


def _extend(x: Value, axis: int, before: Size, after: Size, mode: str) -> Value:
    """Negative pads crop first, and what is left is repeated."""
    total = checked_size(x.shape[axis] + before + after)
    cut = sizes.maximum(-before, 0)
    length = checked_size(x.shape[axis] - cut - sizes.maximum(-after, 0))
    place = ramp(total) - ops.from_size(sizes.maximum(before, 0))
    if mode == "edge":
        place = ops.clamp(place, 0, ops.from_size(length - 1))
    elif mode == "wrap":
        place = floor_mod(place, ops.from_size(sizes.maximum(length, 1)))
    else:
        period = ops.from_size(sizes.maximum(2 * length - 2, 1))
        place = floor_mod(place, period)
        place = ops.minimum(place, period - place)
    kept = ops.narrow(x, axis, cut, length)
    if not (isinstance(before, int) and isinstance(after, int) and min(before, after) >= 0):
        return ops.gather(kept, place, axis=axis)
    # Only the borders need gathering, which is slower than copying.
    ends = ops.narrow(place, 0, 0, before), ops.narrow(place, 0, total - after, after)
    left, right = (ops.gather(kept, end, axis=axis) for end in ends)
    return ops.concat([left, kept, right], axis)


@converts("CenterCropPad")
def center_crop_pad(x: Value, shape: Static, *, axes: Shape = ()) -> Value:
    target = spread(axes or tuple(range(x.rank)), shape, x.shape)
    for axis, wanted in enumerate(map(checked_size, target)):
        growth = wanted - x.shape[axis]
        before = sizes.maximum(growth, 0) // 2 - sizes.maximum(-growth, 0) // 2
        before = shortened(before, signed=True)
        x = ops.pad_axis(x, axis, before, growth - before)
    return x


@converts("Trilu")
def trilu(x: Value, k: Static = (0,), *, upper: int = 1) -> Value:
    *_, rows, columns = x.shape
    offset, diagonal = ramp(columns, 1, 2) - ramp(rows, 0, 2), ops.from_size(single(k))
    return ops.where(offset >= diagonal if upper else offset <= diagonal, x, 0)


@converts("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    require({batch_axis, time_axis} == {0, 1}, "the batch and time axes are 0 and 1")
    lengths = along(ops.require_shape(lengths, [x.shape[batch_axis]]), batch_axis, 2)
    time = ramp(x.shape[time_axis], time_axis, 2)
    time = ops.where(time < lengths, lengths - 1 - time, time)
    batch = ramp(x.shape[batch_axis], batch_axis, 2)
    return ops.gather(x, *((batch, time) if time_axis else (time, batch)))

"""Operators that sample an image between its pixels."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

from onnxkiln_passes.ir import ops, sizes
from onnxkiln_passes.ir.dtypes import I64
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Size

from ...registry import converts
from ..indices import element, ramp
from ..layers.convolution import Windows, channels_first, channels_last
from ..tensors.arithmetic import as_float, floor_mod, like
from .resize import cubic_weight


class Tap(NamedTuple):
    """Whole positions along one axis."""

    place: Value
    weight: Value
    inside: Value | None = None  # Where it is false, the tap gives zero whatever the image holds.


Taps: TypeAlias = list[Tap]


def linear_taps(place: Value) -> Taps:
    low = ops.apply("floor", place)
    return [Tap(low, 1 - (place - low)), Tap(low + 1, place - low)]


def _cubic_taps(place: Value) -> Taps:
    low = ops.apply("floor", place)
    return [Tap(low + k, cubic_weight(place - low - k, -0.75)) for k in range(-1, 3)]


def _zero_outside(taps: Taps, size: Size) -> Taps:
    end = ops.from_size(size, taps[0].place.dtype)
    return [tap._replace(inside=(tap.place >= 0) & (tap.place < end)) for tap in taps]


def weighted_taps(pixels: Value, leading: Sequence[Value], taps: Sequence[Taps]) -> list[Value]:
    """Each combination of taps, read from [*leading, *space, channels] and weighted."""
    indexed = [
        [
            tap._replace(place=ops.clamp(tap.place.astype(I64), 0, ops.from_size(size - 1)))
            for tap in own
        ]
        for own, size in zip(taps, pixels.shape[len(leading) :])
    ]
    terms = []
    for corner in itertools.product(*indexed):
        places, weights, insides = zip(*corner)
        weight = ops.unsqueeze(reduce(operator.mul, weights), [-1]).astype(pixels.dtype)
        term = ops.gather(pixels, *leading, *places) * weight
        if masks := [inside for inside in insides if inside is not None]:
            term = ops.where(ops.unsqueeze(reduce(operator.and_, masks), [-1]), term, 0)
        terms.append(term)
    return terms


def _reflected(place: Value, low: float, span: Value) -> Value:
    folded = floor_mod(place - low, 2 * span)
    return ops.where(span > 0, ops.minimum(folded, 2 * span - folded) + low, 0)


@converts("GridSample")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    mode, (batch, _, *space) = mode.removeprefix("bi"), x.shape
    require(mode in ("nearest", "linear", "cubic"), f"{mode!r} is not a mode")
    require(padding_mode in ("zeros", "border", "reflection"), f"{padding_mode!r} is not a padding")
    grid = ops.require_shape(ops.widen(grid), [batch, *grid.shape[1:-1], len(space)])
    every = []
    for axis, size in enumerate(space):
        low = 0 if align_corners else -0.5
        span = ops.from_size(size - bool(align_corners), grid.dtype)
        place = (element(grid, len(space) - 1 - axis, -1) + 1) * span / 2 + low
        if mode == "nearest":
            if padding_mode == "reflection":
                place = _reflected(place, low, span)
            taps = [Tap(ops.apply("round", place), ops.constant(1, grid.dtype))]
        else:
            taps = linear_taps(place) if mode == "linear" else _cubic_taps(place)
        if padding_mode == "zeros":
            taps = _zero_outside(taps, size)
        elif padding_mode == "reflection":
            taps = [tap._replace(place=_reflected(tap.place, low, span)) for tap in taps]
        every.append([tap._replace(place=ops.clamp(tap.place, -1, span + 1)) for tap in taps])
    terms = weighted_taps(channels_last(as_float(x)), [ramp(batch, 0, grid.rank - 1)], every)
    return like(channels_first(reduce(operator.add, terms)), x)


@converts("DeformConv")
def deform_conv(
    x: Value,
    w: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    **geometry: Any,
) -> Value:
    """Samples every window, and multiplies those by the weights."""
    (batch, channels, *space), (filters, depth, *kernel) = x.shape, w.shape
    windows, rank = Windows.over(x.shape[2:], w.shape[2:], **geometry), len(space)
    counts, taps = windows.counts(x.shape[2:]), sizes.product(kernel)

    def by_window(values: Value, each: int) -> Value:
        """As [batch, *counts, *kernel, offset groups, each]."""
        values = ops.require_shape(values, [batch, offset_group * taps * each, *counts])
        split = ops.reshape(
            channels_last(ops.widen(values)), [batch, *counts, offset_group, *kernel, each]
        )
        return ops.move_axis(split, rank + 1, -2)

    shifts = by_window(offset, rank)
    every = [
        _zero_outside(
            linear_taps(
                element(shifts, axis, -1) + ops.unsqueeze(place, [-1]).astype(shifts.dtype)
            ),
            size,
        )
        for axis, (place, size) in enumerate(zip(windows.places(x.shape[2:]), space))
    ]
    grouped = ops.reshape(ops.widen(x), [batch, offset_group, channels // offset_group, *space])
    leading = [ramp(batch, 0, shifts.rank - 1), ramp(offset_group)]
    seen = reduce(operator.add, weighted_taps(ops.move_axis(grouped, 2, -1), leading, every))
    seen = seen if mask is None else seen * by_window(mask, 1)
    area = sizes.product(counts)
    rows = ops.move_axis(ops.reshape(seen, [batch * area, taps, group, depth]), 2, 0)
    weights = ops.reshape(channels_last(ops.widen(w)), [group, filters // group, taps * depth])
    y = ops.matmul(ops.reshape(rows, [group, batch * area, taps * depth]), ops.swap_last(weights))
    y = ops.reshape(ops.move_axis(y, 0, 1), [batch, *counts, filters])
    return like(channels_first(y if bias is None else y + ops.widen(bias)), x)

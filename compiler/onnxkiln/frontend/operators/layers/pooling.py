"""Pools, and the operators that spread windows back out."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from onnxkiln_passes.ir import composites, control, ops, sizes
from onnxkiln_passes.ir.dtypes import BOOL, I64
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Shape

from ...registry import Site, Static, converts
from ...values.containers import flat
from ..indices import checked_size, ramp
from ..tensors.arithmetic import like
from ..tensors.reductions import sum_over
from .convolution import Windows, channels_first, channels_last


def _with_partial(windows: Windows, space: Shape) -> Windows:
    """Adds each partial window at the end, unless it would start in the padding."""
    pads = []
    for size, stride, span, (before, after) in zip(
        space, windows.strides, windows.spans, windows.pads
    ):
        most = sizes.maximum(sizes.minimum(after + stride - 1, span - 1), after)
        unused = (size + before + most - span) % stride
        pads.append(
            (before, sizes.maximum(most - unused, after) if isinstance(size, int) else most)
        )
    return replace(windows, pads=tuple(pads))


def _with_overhang(windows: Windows, space: Shape) -> Windows:
    """Counts the steps toward zero, so a window that is under a stride too long still has a place.

    ONNX Runtime and ONNX's shape inference do so, though the specification rounds down.
    """
    pads = []
    for size, stride, span, (before, after) in zip(
        space, windows.strides, windows.spans, windows.pads
    ):
        reach = sizes.clamp(span - before - after - 1, 0, stride - 1)
        padded = size + before + after
        extended = sizes.maximum(padded, sizes.minimum(padded + reach, span))
        pads.append((before, extended - size - before))
    return replace(windows, pads=tuple(pads))


def _windows(x: Value, *, kernel_shape: Shape, ceil_mode: int = 0, **geometry: Any) -> Windows:
    windows = Windows.over(x.shape[2:], kernel_shape, **geometry)
    if geometry.get("auto_pad", "").startswith("SAME"):
        return windows
    return (_with_partial if ceil_mode else _with_overhang)(windows, x.shape[2:])


def _pool(x: Value, combine: str, windows: Windows) -> Value:
    """Channels last."""
    for count in windows.counts(x.shape[1:-1]):
        control.check(sizes.less(-1, count), "the input is too small: a size would be {0}", count)
    return ops.widened(composites.pool, x, combine=combine, **vars(windows))


def _flat_places(windows: Windows, space: Shape, *, reverse: bool = False) -> tuple[Value, Value]:
    """Each tap's position in one flattened channel, and whether it lies outside the padding."""
    position, inside = ops.constant(0, I64), ops.constant(True, BOOL)
    for place, size in list(zip(windows.places(space), space))[:: -1 if reverse else 1]:
        position = position * ops.from_size(size) + place
        inside = inside & (place >= 0) & (place < ops.from_size(size))
    return position, inside


@converts("MaxPool")
def max_pool(x: Value, *, node: Site, storage_order: int = 0, **attrs: Any) -> tuple[Value, ...]:
    windows = _windows(x, **attrs)
    peaks = channels_first(_pool(channels_last(x), "max", windows))
    if not node.wants(1):
        return (peaks,)
    batch, channels, *space = x.shape
    area, taps = sizes.product(space), range(x.rank, x.rank + len(space))
    position, inside = _flat_places(windows, x.shape[2:])
    seen = ops.gather(
        ops.reshape(x, [batch, channels, area]), ops.where(inside, position, 0), axis=2
    )
    hit = ops.equal(seen, ops.unsqueeze(peaks, taps)) | ~ops.equal(seen, seen)
    first = ops.reduce(ops.where(hit & inside, position, sizes.LARGEST), "min", taps)
    if storage_order:
        other, _ = _flat_places(windows, x.shape[2:], reverse=True)
        first = ops.reduce(ops.where(ops.equal(position, first) & inside, other, 0), "max", taps)
    planes = ops.reshape(ramp(batch * channels), [batch, channels, *[1] * len(space)])
    return peaks, ops.squeeze(first, taps) + planes * ops.from_size(area)


@converts("AveragePool")
def average_pool(
    x: Value,
    *,
    node: Site,
    kernel_shape: Shape,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **attrs: Any,
) -> Value:
    windows = _windows(x, kernel_shape=kernel_shape, ceil_mode=ceil_mode, **attrs)
    wide, space, uncounted = channels_last(ops.widen(x)), x.shape[2:], windows.pads
    stated = Windows.over(space, kernel_shape, **attrs).pads
    if count_include_pad and node.opset < 19 and not ceil_mode:
        stated = windows.pads  # ONNX Runtime counts an overhang in these opsets.
    if count_include_pad:  # What lies beyond the stated padding does not count.
        space = tuple(size + before + after for size, (before, after) in zip(space, stated))
        uncounted = tuple((0, pair[1] - after) for pair, (_, after) in zip(windows.pads, stated))
    if all(pair == (0, 0) for pair in uncounted):
        counts = ops.from_size(sizes.product(windows.kernel), wide.dtype)
    elif not ceil_mode and (count_include_pad or set(stated) == {(0, 0)}):
        # A window that overhangs is the only one on its axis.
        taps = map(sizes.minimum, windows.kernel, map(sizes.ceil_divide, space, windows.dilations))
        counts = ops.from_size(sizes.product(taps), wide.dtype)
    else:
        ones = ops.full([1, *space, 1], 1, wide.dtype)
        counts = _pool(ones, "add", replace(windows, pads=uncounted))
    return like(channels_first(_pool(wide, "add", windows) / counts), x)


@converts("LpPool")
def lp_pool(x: Value, *, p: int = 2, **attrs: Any) -> Value:
    sums = _pool(ops.apply("pow", abs(channels_last(x)), p), "add", _windows(x, **attrs))
    return channels_first(ops.apply("pow", sums, 1 / p))


@converts("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return ops.mean(x, range(2, x.rank))


@converts("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return ops.reduce(x, "max", range(2, x.rank))


@converts("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return ops.apply("pow", sum_over(ops.apply("pow", abs(x), p), range(2, x.rank)), 1 / p)


@converts("MaxUnpool")
def max_unpool(
    x: Value, indices: Value, output_shape: Static = (), *, kernel_shape: Shape, **geometry: Any
) -> Value:
    windows = Windows.over(x.shape[2:], kernel_shape, **geometry)
    space = [
        (count - 1) * stride + span - before - after
        for count, stride, span, (before, after) in zip(
            x.shape[2:], windows.strides, windows.spans, windows.pads
        )
    ]
    shape = [checked_size(size) for size in output_shape or (*x.shape[:2], *space)]
    zeros = ops.full([sizes.product(shape)], 0, x.dtype)
    return ops.reshape(ops.scatter(zeros, flat(x), flat(indices)), shape)


@converts("Col2Im")
def col2im(x: Value, image_shape: Static, block_shape: Static, **geometry: Any) -> Value:
    space, kernel = (tuple(map(checked_size, shape)) for shape in (image_shape, block_shape))
    windows, rank = Windows.over(space, kernel, **geometry), len(space)
    batch, channels = x.shape[0], x.shape[1] // sizes.product(kernel)
    blocks = ops.reshape(x, [batch, channels, *kernel, *map(checked_size, windows.counts(space))])
    blocks = ops.transpose(blocks, [0, 1, *range(2 + rank, blocks.rank), *range(2, 2 + rank)])
    position, inside = _flat_places(windows, space)
    area = sizes.product(space)  # One more element takes what falls in the padding.
    position = ops.where(inside, position, ops.from_size(area))
    zeros = ops.full([batch, channels, area + 1], 0, x.dtype)
    sums = ops.scatter(zeros, blocks, position, axis=2, combine="add")
    return ops.reshape(ops.narrow(sums, 2, 0, area), [batch, channels, *space])

"""Convolutions, and where their windows and those of pools lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.primitives import Axes, Pads, put, window_count
from onnxkiln_passes.ir.sizes import Shape, Size

from ..indices import flip, ramp
from ..registry import converts


def channels_last(x: Value) -> Value:
    return ops.move_axis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return ops.move_axis(x, -1, 1)


def _halves(total: Size, auto_pad: str) -> tuple[Size, Size]:
    smaller = total // 2
    return (smaller, total - smaller) if auto_pad == "SAME_UPPER" else (total - smaller, smaller)


@dataclass(frozen=True)
class Windows:
    kernel: Shape
    strides: Axes
    dilations: Axes
    pads: Pads

    @staticmethod
    def over(
        space: Shape,
        kernel: Shape,
        *,
        auto_pad: str = "NOTSET",
        dilations: Axes = (),
        pads: Shape = (),
        strides: Axes = (),
    ) -> Windows:
        rank = len(space)
        strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
        pads = pads if pads and auto_pad in ("NOTSET", "") else (0,) * 2 * rank
        fits = 0 < rank == len(kernel) == len(strides) == len(dilations) == len(pads) / 2
        require(fits, f"the kernel, strides, dilations or pads do not fit {rank} spatial axes")
        require(min(*strides, *dilations) > 0, "strides and dilations are positive")
        require(not any(sizes.at_most(k, 0) for k in kernel), "a kernel's sizes are positive")
        windows = Windows(kernel, strides, dilations, tuple(zip(pads[:rank], pads[rank:])))
        if auto_pad in ("NOTSET", "VALID", ""):
            return windows
        require(auto_pad in ("SAME_UPPER", "SAME_LOWER"), f"{auto_pad!r} is not a way to pad")
        totals = [
            sizes.maximum((sizes.ceil_divide(size, stride) - 1) * stride + span - size, 0)
            for size, stride, span in zip(space, strides, windows.spans)
        ]
        return Windows(kernel, strides, dilations, tuple(_halves(t, auto_pad) for t in totals))

    @property
    def spans(self) -> Shape:
        return tuple((size - 1) * step + 1 for size, step in zip(self.kernel, self.dilations))

    def counts(self, space: Shape) -> Shape:
        padded = [size + before + after for size, (before, after) in zip(space, self.pads)]
        return tuple(map(window_count, padded, self.kernel, self.strides, self.dilations))

    def places(self, space: Shape) -> list[Value]:
        """For each axis, the position that each tap reads: to broadcast to [*counts, *kernel]."""
        rank = len(space)
        return [
            ramp(count, axis, 2 * rank) * self.strides[axis]
            + ramp(self.kernel[axis], rank + axis, 2 * rank) * self.dilations[axis]
            - ops.from_size(self.pads[axis][0])
            for axis, count in enumerate(self.counts(space))
        ]


def _kernel(w: Value, kernel_shape: Sequence[int]) -> Value:
    return (
        ops.require_shape(w, (*w.shape[:2], *kernel_shape), "a kernel size") if kernel_shape else w
    )


@converts("Conv")
def convolve(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Value:
    w = _kernel(w, kernel_shape)
    windows = Windows.over(x.shape[2:], w.shape[2:], **geometry)
    result = ops.conv(
        channels_last(x),
        ops.transpose(w, [*range(2, w.rank), 1, 0]),
        strides=windows.strides,
        dilations=windows.dilations,
        pads=windows.pads,
        groups=group,
    )
    return channels_first(result if bias is None else result + ops.require_shape(bias, w.shape[:1]))


def _phases(w: Value, axis: int, stride: int, dilation: int) -> Value:
    """One axis of a kernel as two: the taps, last first, and the `stride` outputs of each step."""
    size = w.shape[axis]
    span = (size - 1) * dilation + 1
    taps = sizes.ceil_divide(span, stride)
    spaced = ops.pad_to(ops.unsqueeze(w, [axis + 1]), axis + 1, dilation)
    dense = ops.narrow(ops.reshape(spaced, put(w.shape, axis, size * dilation)), axis, 0, span)
    whole = ops.pad_to(dense, axis, taps * stride)
    return flip(ops.reshape(whole, [*w.shape[:axis], taps, stride, *w.shape[axis + 1 :]]), axis)


@converts("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Axes = (),
    output_shape: Axes = (),
    **geometry: Any,
) -> Value:
    """A convolution with stride one, whose channels hold each step's block of outputs."""
    w, (batch, _, *space) = _kernel(w, kernel_shape), x.shape
    windows, rank = Windows.over(x.shape[2:], w.shape[2:], **geometry), len(space)
    strides, (channels, filters) = windows.strides, w.shape[:2]
    crops: list[tuple[Size, Size]] = []  # The start and length of the result along each axis.
    for axis, (size, stride, span) in enumerate(zip(space, strides, windows.spans)):
        whole = (size - 1) * stride + span + (output_padding[axis] if output_padding else 0)
        before, after = windows.pads[axis] if auto_pad in ("NOTSET", "") else (0, 0)
        length = whole - before - after
        if output_shape or auto_pad.startswith("SAME"):
            length = output_shape[axis - rank] if output_shape else size * stride
            before, _ = _halves(sizes.maximum(whole - length, 0), auto_pad)
        control.check(sizes.less(-1, length), "a size of the result would be {0}", length)
        crops.append((before, length))

    w = ops.reshape(w, [group, channels // group, *w.shape[1:]])
    for axis in reversed(range(rank)):
        w = _phases(w, 3 + axis, strides[axis], windows.dilations[axis])
    w = ops.transpose(w, [*range(3, w.rank, 2), 1, 0, *range(4, w.rank, 2), 2])
    block = w.shape[rank + 1 :]  # Groups, then strides, then a group's filters.
    pads, starts = [], []
    for size, stride, taps, (start, length) in zip(space, strides, w.shape, crops):
        skipped = sizes.minimum(start // stride, taps - 1)
        beyond = sizes.maximum(sizes.ceil_divide(start + length, stride) - size, 0)
        pads.append((taps - 1 - skipped, beyond))
        starts.append(start - skipped * stride)
    ones = (1,) * rank
    weights = ops.reshape(w, [*w.shape[: rank + 1], sizes.product(block)])
    y = ops.conv(
        channels_last(x), weights, strides=ones, dilations=ones, pads=(*pads,), groups=group
    )
    if bias is not None:
        y = y + ops.reshape(
            ops.expand(ops.reshape(bias, [group, *ones, filters]), block), y.shape[-1:]
        )

    steps = y.shape[1:-1]
    y = ops.reshape(y, [batch, *steps, *block])
    interleaved = [axis for k in range(1, rank + 1) for axis in (k, rank + 1 + k)]
    y = ops.transpose(y, [0, *interleaved, rank + 1, y.rank - 1])
    y = ops.reshape(y, [batch, *(n * s for n, s in zip(steps, strides)), group * filters])
    for axis, (start, (_, length)) in enumerate(zip(starts, crops), 1):
        y = ops.narrow(y, axis, start, length)
    return channels_first(y)

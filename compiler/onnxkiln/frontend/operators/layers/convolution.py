"""Convolutions, and where their windows and those of pools lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnxkiln_passes.ir import ops, sizes
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.primitives import Axes, Pads, window_count
from onnxkiln_passes.ir.sizes import Shape, Size

from ...registry import converts
from ..indices import ramp


def channels_last(x: Value) -> Value:
    return ops.move_axis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return ops.move_axis(x, -1, 1)


def halves(total: Size, auto_pad: str) -> tuple[Size, Size]:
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
        return Windows(kernel, strides, dilations, tuple(halves(t, auto_pad) for t in totals))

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


def checked_kernel(w: Value, kernel_shape: Sequence[int]) -> Value:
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
    w = checked_kernel(w, kernel_shape)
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

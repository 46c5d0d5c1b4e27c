"""ConvTranspose, as convolutions with stride one whose channels hold each step's block of outputs.

An output's phase is its position within its block. Each phase has its own taps of the kernel.
Where phases read different inputs, one convolution for them all needs weights of zero, which would
spread an infinity or NaN. Each run of like phases then has a convolution of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from math import gcd, inf
from typing import Any, NamedTuple

from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.builder import trace
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.primitives import Axes, Pads, put, take
from onnxkiln_passes.ir.sizes import Size

from ...registry import converts
from ..indices import flip, single
from .convolution import Windows, channels_first, channels_last, checked_kernel, halves

# With fewer, one run's convolution would leave most of a vector's lanes empty.
_FEWEST_FILTERS_BY_RUNS = 16


class _Run(NamedTuple):
    """Neighbouring phases of one axis that read the same inputs."""

    first: int
    phases: int
    lag: int  # How many steps behind the output's own the nearest input is.
    taps: Size
    dilation: int


def _runs(size: Size, stride: int, dilation: int) -> Iterator[_Run]:
    common = gcd(stride, dilation)
    period = stride // common
    reads: list[tuple[int, Size]] = [(0, 0)] * stride
    for tap in range(period):
        lag, phase = divmod(tap * dilation, stride)
        if (taps := sizes.ceil_divide(size - tap, period)) != 0:
            reads[phase] = lag, taps
    for (lag, taps), alike in groupby(range(stride), reads.__getitem__):
        phases = list(alike)
        yield _Run(phases[0], len(phases), lag, taps, dilation // common)


def _phases(w: Value, axis: int, stride: int, dilation: int) -> Value:
    """One axis of a kernel as two: the taps, last first, and the `stride` outputs of each step."""
    size = w.shape[axis]
    span = (size - 1) * dilation + 1
    taps = sizes.ceil_divide(span, stride)
    spaced = ops.pad_to(ops.unsqueeze(w, [axis + 1]), axis + 1, dilation)
    dense = ops.narrow(ops.reshape(spaced, put(w.shape, axis, size * dilation)), axis, 0, span)
    whole = ops.pad_to(dense, axis, taps * stride)
    return flip(ops.reshape(whole, [*w.shape[:axis], taps, stride, *w.shape[axis + 1 :]]), axis)


def _convolve(
    x: Value, w: Value, bias: Value | None, groups: int, dilations: Axes, pads: Pads
) -> Value:
    """`w` is [*taps, channels, *block] and the result [batch, *steps, *block].

    A block is [groups, *phases, filters].
    """
    rank = len(pads)
    block = w.shape[rank + 1 :]
    weights = ops.reshape(w, [*w.shape[: rank + 1], sizes.product(block)])
    y = ops.conv(x, weights, strides=(1,) * rank, dilations=dilations, pads=pads, groups=groups)
    if bias is not None:
        y = y + ops.reshape(ops.expand(bias, block), y.shape[-1:])
    return ops.reshape(y, [*y.shape[:-1], *block])


def _convolve_runs(
    padded: Value, w: Value, bias: Value | None, groups: int, runs: Sequence[Sequence[_Run]]
) -> Value:
    """As `_convolve`, with one convolution for each choice of a run on every axis."""
    rank = len(runs)
    steps = [size - taps + 1 for size, taps in zip(padded.shape[1:-1], w.shape)]

    def joined(x: Value, w: Value, *chosen: _Run) -> Value:
        if (axis := len(chosen)) == rank:
            dilations = tuple(run.dilation for run in chosen)
            return _convolve(x, w, bias, groups, dilations, ((0, 0),) * rank)
        parts = []
        for run in runs[axis]:
            own = ops.narrow(w, rank + 2 + axis, run.first, run.phases)
            if run.taps == 0:
                shape = [x.shape[0], *steps, *own.shape[rank + 1 :]]
                parts.append(ops.expand(ops.constant(0, x.dtype) if bias is None else bias, shape))
                continue
            reach = (run.taps - 1) * run.dilation
            start = w.shape[axis] - 1 - run.lag - reach
            read = ops.narrow(x, 1 + axis, start, steps[axis] + reach)
            parts.append(
                joined(read, ops.narrow(own, axis, start, run.taps, run.dilation), *chosen, run)
            )
        return ops.concat(parts, rank + 2 + axis)

    return joined(padded, w)


def _interleaved(blocks: Value) -> Value:
    """Blocks of outputs as an image, channels last."""
    rank = (blocks.rank - 3) // 2
    pairs = [(k, rank + 1 + k) for k in range(1, rank + 1)]  # Of a step and a phase.
    channels = rank + 1, blocks.rank - 1
    merged = [(0,), *pairs, channels]
    ordered = ops.transpose(blocks, [axis for axes in merged for axis in axes])
    return ops.reshape(ordered, [sizes.product(take(blocks.shape, axes)) for axes in merged])


def _is_finite(x: Value) -> Size:
    """A sum that overflows also gives 0."""
    total = ops.reduce(ops.widen(x), "add", range(x.rank))
    return single(ops.to_sizes(abs(total) < inf))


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
    w, space = checked_kernel(w, kernel_shape), x.shape[2:]
    windows, rank = Windows.over(space, w.shape[2:], **geometry), len(space)
    strides, (channels, filters) = windows.strides, w.shape[:2]
    crops: list[tuple[Size, Size]] = []  # The start and length of the result along each axis.
    for axis, (size, stride, span) in enumerate(zip(space, strides, windows.spans)):
        whole = (size - 1) * stride + span + (output_padding[axis] if output_padding else 0)
        before, after = windows.pads[axis] if auto_pad in ("NOTSET", "") else (0, 0)
        length = whole - before - after
        if output_shape or auto_pad.startswith("SAME"):
            length = output_shape[axis - rank] if output_shape else size * stride
            before, _ = halves(sizes.maximum(whole - length, 0), auto_pad)
        control.check(sizes.less(-1, length), "a size of the result would be {0}", length)
        crops.append((before, length))

    runs = [list(each) for each in map(_runs, windows.kernel, strides, windows.dilations)]
    w = ops.reshape(w, [group, channels // group, *w.shape[1:]])
    for axis in reversed(range(rank)):
        w = _phases(w, 3 + axis, strides[axis], windows.dilations[axis])
    w = ops.transpose(w, [*range(3, w.rank, 2), 1, 0, *range(4, w.rank, 2), 2])
    pads, starts = [], []
    for size, stride, taps, (start, length) in zip(space, strides, w.shape, crops):
        skipped = sizes.minimum(start // stride, taps - 1)
        beyond = sizes.maximum(sizes.ceil_divide(start + length, stride) - size, 0)
        pads.append((taps - 1 - skipped, beyond))
        starts.append(start - skipped * stride)
    if bias is not None:
        bias = ops.reshape(bias, [group, *[1] * rank, filters])
    pixels = channels_last(x)

    def at_once() -> list[Value]:
        return [_interleaved(_convolve(pixels, w, bias, group, (1,) * rank, tuple(pads)))]

    def by_runs() -> list[Value]:
        padded = ops.pad(pixels, [(0, 0), *pads, (0, 0)])
        return [_interleaved(_convolve_runs(padded, w, bias, group, runs))]

    if all(len(each) == 1 and each[0].dilation == 1 for each in runs):
        (y,) = at_once()
    elif filters in range(_FEWEST_FILTERS_BY_RUNS):
        (y,) = control.branch(_is_finite(x), trace(at_once), trace(by_runs))
    else:
        (y,) = by_runs()
    for axis, (start, (_, length)) in enumerate(zip(starts, crops), 1):
        y = ops.narrow(y, axis, start, length)
    return channels_first(y)

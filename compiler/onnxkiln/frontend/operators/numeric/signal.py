"""Operators on signals. A complex number is a last axis of size two."""

from __future__ import annotations

import onnx

from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.dtypes import F64, I64
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Size

from ...reading.tensors import dtype_of
from ...registry import Static, converts
from ..indices import checked_position, checked_size, on_axis, ramp, single
from ..tensors.arithmetic import like
from .fourier import transform


def _is_own_mirror(bins: Size, length: Size) -> Value:
    """Marks the first and the middle frequency."""
    doubled = ramp(bins, 0, 2) * 2
    return ops.equal(doubled, 0) | ops.equal(doubled, ops.from_size(length))


def _with_real_bins(spectrum: Value, length: Size) -> Value:
    """Two bins of a real signal are real. A residue of either sign would decide their phase."""
    imaginary = _is_own_mirror(spectrum.shape[-2], length) & ops.equal(ramp(2), 1)
    return ops.where(imaginary, 0, spectrum)


def _dft(x: Value, length: Size | None, inverse: int, onesided: int) -> Value:
    given, parts = x.shape[-2:]
    control.check(
        sizes.less(0, parts) * sizes.less(parts, 3), "the last size is {0}, not 1 or 2", parts
    )
    if length is None:
        length = 2 * (given - 1) if inverse and onesided else given
    length = checked_size(length)
    wide = ops.pad_to(ops.widen(x), -2, length)
    if not inverse:
        spectrum = transform(wide, -1)
        spectrum = ops.pad_to(spectrum, -2, length // 2 + 1) if onesided else spectrum
        return like(_with_real_bins(spectrum, length) if parts == 1 else spectrum, x)
    if onesided:
        mirrored = ops.where(ramp(length, 0, 2) * 2 < ops.from_size(length), wide * 2, 0)
        wide = ops.where(_is_own_mirror(length, length), wide, mirrored)
    signal = transform(wide, 1) / ops.from_size(length, wide.dtype)
    return like(ops.narrow(signal, -1, 0, 1) if onesided else signal, x)


@converts("DFT")
def dft_17(
    x: Value, length: Static = (), *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    return dft(x, length, (axis,), inverse=inverse, onesided=onesided)


@converts("DFT", since=20)
def dft(
    x: Value, length: Static = (), axis: Static = (-2,), *, inverse: int = 0, onesided: int = 0
) -> Value:
    def build(axis: int) -> Value:
        y = _dft(ops.move_axis(x, axis, -2), single(length) if length else None, inverse, onesided)
        return ops.move_axis(y, -2, axis)

    return on_axis(checked_position(single(axis), x.rank, "axis"), x.rank - 1, build)


@converts("STFT")
def stft(
    signal: Value,
    step: Static,
    window: Value | None = None,
    length: Static = (),
    *,
    onesided: int = 1,
) -> Value:
    signal = ops.unsqueeze(signal, [2]) if signal.rank == 2 else signal
    require(signal.rank == 3, "the signal must have three axes")
    hop = checked_size(single(step))
    control.check(sizes.less(0, hop), "the frame step must be positive")
    size = checked_size(single(length)) if length else signal.shape[1]
    if window is not None:
        window = ops.require_shape(window, [size], "the window's size") if length else window
        size = window.count
    frames = ops.window(signal, 1, size, hop)
    return _dft(ops.swap_last(frames if window is None else frames * window), None, 0, onesided)


@converts("MelWeightMatrix")
def mel_weight_matrix(
    bands: Static,
    length: Static,
    rate: Value,
    lowest: Value,
    highest: Value,
    *,
    output_datatype: int = onnx.TensorProto.FLOAT,
) -> Value:
    count, size = checked_size(single(bands)), checked_size(single(length))
    low, high = (ops.apply("log1p", hertz.astype(F64) / 700) for hertz in (lowest, highest))
    mels = ramp(count + 2).astype(F64) * (high - low) / ops.from_size(count + 2, F64) + low
    bins = ops.apply("expm1", mels) * 700 * ops.from_size(size + 1, F64) / rate.astype(F64)
    left, centre, right = (ops.narrow(bins.astype(I64), 0, k, count).astype(F64) for k in range(3))
    place = ramp(size // 2 + 1, 0, 2).astype(F64)
    slope = ops.where(
        place < centre, (place - left) / (centre - left), (right - place) / (right - centre)
    )
    weights = ops.where(ops.equal(place, centre), 1, ops.maximum(slope, 0))
    return weights.astype(dtype_of(output_datatype))

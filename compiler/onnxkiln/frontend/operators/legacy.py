"""Operators that ONNX dropped or never had, and that old exporters wrote."""

from __future__ import annotations

from collections.abc import Sequence

from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.graph import Value

from ..registry import converts
from .images.warping import grid_sample
from .indices import along
from .tensors.arithmetic import softplus
from .tensors.slicing import slice_, trilu

converts("DynamicSlice")(slice_)
converts("GridSample", domain="com.microsoft")(grid_sample)
converts("Trilu", domain="com.microsoft")(trilu)


@converts("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float, beta: float) -> Value:
    return softplus(x * beta) * alpha


@converts("ImageScaler")
def image_scaler(x: Value, *, bias: Sequence[float] = (0.0,), scale: float = 1.0) -> Value:
    return x * scale + along(ops.constant(bias, x.dtype), 1, x.rank)


@converts("Crop")
def crop(x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    left, top, right, bottom = border
    for axis, start, margin in ((2, top, bottom), (3, left, right)):
        size = x.shape[axis]
        length = scale[axis - 2] if scale else size - start - margin
        fits = sizes.all_of(sizes.less(-1, n) for n in (start, length, size - start - length))
        control.check(fits, "cannot crop {0} of {1} elements", length, size)
        x = ops.narrow(x, axis, start, length)
    return x

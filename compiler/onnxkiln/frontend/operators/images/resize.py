"""Resize and Upsample, one axis at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.dtypes import F32, F64, I64
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.primitives import put
from onnxkiln_passes.ir.sizes import Size

from ...registry import Static, converts
from ..indices import along, checked_size, element, ramp, single, size_of
from ..tensors.arithmetic import like
from ..tensors.reductions import sum_over

_TRANSFORMATIONS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric", "tf_crop_and_resize"),
)
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple")
_TIE = 1e-6  # A float32 coordinate this near a half is one, as in ONNX Runtime.


def _floor(x: Value) -> Value:
    return ops.apply("floor", x)


def _number(x: Value) -> float | None:
    return None if x.data is None else float(x.data)


def _weighted(x: Value, weight: Value) -> Value:
    """A neighbour of no weight does not count: it could be a NaN of another channel or image."""
    return ops.where(ops.equal(weight, 0), 0, x) * weight


def cubic_weight(distance: Value, a: float) -> Value:
    d = abs(distance)
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return ops.where(d <= 1, near, ops.where(d < 2, far, 0))


@dataclass(frozen=True)
class _Axis:
    index: int
    before: Size
    after: Size
    scale: Value  # A float32 scalar, as are the ends of the region.
    region: tuple[Value, Value]
    is_sized: bool  # Whether the scale is exactly `after / before`.


@dataclass(frozen=True)
class _Method:
    antialias: int = 0
    coordinate_transformation_mode: str = "half_pixel"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0.0
    mode: str = "nearest"
    nearest_mode: str = "round_prefer_floor"

    def __post_init__(self) -> None:
        transformation, rounding = self.coordinate_transformation_mode, self.nearest_mode
        require(
            transformation in _TRANSFORMATIONS,
            f"{transformation!r} is not a coordinate transformation",
        )
        require(
            self.mode != "nearest" or rounding in _ROUNDINGS, f"{rounding!r} is not a way to round"
        )

    @property
    def crops(self) -> bool:
        return self.coordinate_transformation_mode == "tf_crop_and_resize"

    def sources(self, axis: _Axis) -> Value:
        """Where in the input each element of the output lies."""
        place, scale = ramp(axis.after).astype(F32), axis.scale
        before, after = ops.from_size(axis.before, F32), ops.from_size(axis.after, F32)
        centred, (start, end) = (place + 0.5) / scale - 0.5, axis.region
        match self.coordinate_transformation_mode:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                return before / 2 * (1 - after / (scale * before)) + centred
            case "pytorch_half_pixel":
                return ops.where(after > 1, centred, 0)
            case "tf_half_pixel_for_nn":
                return (place + 0.5) / scale
            case "align_corners":
                return place * (before - 1) / ops.maximum(after - 1, 1)
            case "tf_crop_and_resize":
                spaced = start * (before - 1) + place * (end - start) * (before - 1) / (after - 1)
                return ops.where(after > 1, spaced, (start + end) * (before - 1) / 2)
        return place / scale

    def exact_sources(self, axis: _Axis) -> tuple[Value, Size]:
        """The same for an axis that `is_sized`, as numerators and their denominator."""
        place, before, after = ramp(axis.after), axis.before, sizes.maximum(axis.after, 1)
        centre = (2 * place + 1) * ops.from_size(before)
        match self.coordinate_transformation_mode:
            case "half_pixel" | "half_pixel_symmetric":
                return centre - ops.from_size(after), 2 * after
            case "pytorch_half_pixel":
                return (centre - ops.from_size(after)) * ops.from_size(
                    sizes.less(1, after)
                ), 2 * after
            case "tf_half_pixel_for_nn":
                return centre, 2 * after
            case "align_corners":
                return place * ops.from_size(before - 1), sizes.maximum(after - 1, 1)
        return place * ops.from_size(before), after

    def nearest(self, axis: _Axis) -> Value:
        """The position that each element of the output copies."""
        if axis.is_sized and not self.crops and self.nearest_mode != "simple":
            numerator, unit = self.exact_sources(axis)
            rounding = {
                "floor": 0,
                "ceil": unit - 1,
                "round_prefer_floor": (unit - 1) // 2,
                "round_prefer_ceil": unit // 2,
            }
            return (numerator + ops.from_size(rounding[self.nearest_mode])) / ops.from_size(unit)
        place = self.rounded(self.sources(axis), axis.scale)
        if not self.crops and axis.scale.data is None:
            return ops.where(ops.equal(axis.scale, 1), ramp(axis.after).astype(F32), place)
        return place

    def rounded(self, source: Value, scale: Value) -> Value:
        match self.nearest_mode:
            case "simple":  # ONNX Runtime's name for the one way before opset 11.
                return ops.where(scale < 1, ops.apply("ceil", source), _floor(source))
            case "round_prefer_floor":
                return _floor(source) + (source - _floor(source) > 0.5 + _TIE).astype(F32)
            case "round_prefer_ceil":
                return _floor(source) + (source - _floor(source) > 0.5 - _TIE).astype(F32)
        return ops.apply(self.nearest_mode, source)

    def repeats(self, axis: _Axis) -> int | None:
        """How often each element is repeated, if that is all that happens to this axis."""
        transformation, scale = self.coordinate_transformation_mode, _number(axis.scale)
        factor = round(scale or 0)
        if factor != scale or axis.after != axis.before * factor or self.crops:
            return None
        if factor == 1:
            return 1
        if transformation in ("asymmetric", "tf_half_pixel_for_nn"):
            exact = self.nearest_mode in ("floor", "simple")
        else:
            exact = "half_pixel" in transformation and self.nearest_mode.startswith("round")
        return factor if exact and self.mode == "nearest" else None

    def resize(self, x: Value, axis: _Axis) -> Value:
        at, last = axis.index, ops.from_size(axis.before - 1)
        if factor := self.repeats(axis):
            spaced = ops.unsqueeze(x, [at + 1])
            copies = ops.expand(spaced, put(spaced.shape, at + 1, factor))
            return ops.reshape(copies, put(x.shape, at, axis.after))

        def read(place: Value) -> Value:
            return ops.gather(x, ops.clamp(place.astype(I64), 0, last), axis=at)

        if self.mode == "nearest":
            return read(self.nearest(axis))
        source = self.sources(axis)
        if self.mode == "linear" and not self.antialias:
            source = ops.clamp(source, 0, last.astype(F32))
            share = along(source - _floor(source), at, x.rank).astype(x.dtype)
            return read(_floor(source)) * (1 - share) + _weighted(read(_floor(source) + 1), share)
        places, weights = self._taps(ops.unsqueeze(source, [1]), axis)
        weights = ops.reshape(weights, [*weights.shape, *[1] * (x.rank - 1 - at)])
        return ops.collapse(_weighted(read(places), weights.astype(x.dtype)), "add", [at + 1])

    def _taps(self, source: Value, axis: _Axis) -> tuple[Value, Value]:
        """The positions and weights that make each element of the output."""
        require(self.mode in ("linear", "cubic"), f"{self.mode!r} is not a mode")
        narrowing = ops.minimum(axis.scale, 1) if self.antialias else ops.constant(1, F32)
        radius = (2 if self.mode == "cubic" else 1) / ops.where(narrowing > 0, narrowing, 1)
        reach = size_of(ops.apply("ceil", radius))
        places = _floor(source) + (ramp(2 * reach) - ops.from_size(reach - 1)).astype(F32)
        distance = (places - source) * narrowing
        if self.mode == "cubic":
            weights = cubic_weight(distance, self.cubic_coeff_a)
        else:
            weights = ops.maximum(1 - abs(distance), 0)
        if self.exclude_outside:
            weights = ops.where(
                (places >= 0) & (places < ops.from_size(axis.before, F32)), weights, 0
            )
        if self.exclude_outside or self.antialias:
            weights = weights / sum_over(weights, [1])
        return places, weights


def _scaled_size(size: Size, scale: Value) -> Size:
    control.check(single(ops.to_sizes(scale > 0)), "a scale must be positive")
    return size_of(ops.from_size(size, F32) * scale)


def _ratio(after: Size, before: Size) -> Value:
    if before != 0 and isinstance(whole := after // before, int) and whole * before == after:
        return ops.constant(whole, F32)
    return ops.from_size(after, F32) / ops.from_size(before, F32)


@converts("Resize", since=11)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    shape: Static = (),
    *,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
    **attrs: Any,
) -> Value:
    method = _Method(**attrs)
    axes = [ops.normalize_axis(axis, x.rank) for axis in axes or range(x.rank)]
    before, count = [x.shape[axis] for axis in axes], len(axes)
    if shape:
        require(len(shape) == count, f"there are {len(shape)} sizes for {count} axes")
        after = [checked_size(size) for size in shape]
        factors = list(map(_ratio, after, before))
        if keep_aspect_ratio_policy != "stretch":
            choose = {"not_larger": ops.minimum, "not_smaller": ops.maximum}[
                keep_aspect_ratio_policy
            ]
            factors = [reduce(choose, factors)] * count
            after = [size_of(factors[0] * ops.from_size(size, F32) + 0.5) for size in before]
    else:
        require(scales is not None, "it needs scales or sizes")
        assert scales is not None
        scales = ops.require_shape(scales.astype(F32), [count], "the number of scales")
        factors = [element(scales, k) for k in range(count)]
        after = list(map(_scaled_size, before, factors))
    if roi is None or not method.crops:
        roi = ops.constant([0] * count + [1] * count, F32)
    ends = [element(ops.require_shape(roi.astype(F32), [2 * count]), k) for k in range(2 * count)]
    is_sized = bool(shape) and keep_aspect_ratio_policy == "stretch"
    regions = zip(ends, ends[count:])
    plans = [_Axis(*fields, is_sized) for fields in zip(axes, before, after, factors, regions)]

    interpolates = method.mode != "nearest"
    y = x.astype(F32) if interpolates and x.dtype is not F64 else x
    # The inner axes go first, while there are still few rows to resize.
    for plan in sorted(plans, key=lambda plan: -plan.index):
        y = method.resize(y, plan)
    for plan in plans if method.crops else ():
        source = along(method.sources(plan), plan.index, x.rank)
        outside = (source < 0) | (source > ops.from_size(plan.before - 1, F32))
        y = ops.where(outside, method.extrapolation_value, y)
    if interpolates and x.dtype.is_integer:
        y = ops.clamp(ops.apply("round", y), *x.dtype.limits)
    return like(y, x)


@converts("Resize", since=10)
@converts("Upsample", since=9)
def resize_10(x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    legacy: dict[str, Any] = {
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "simple",
    }
    return resize(x, None, scales, mode=mode.replace("bilinear", "linear"), **legacy)


@converts("Upsample", since=7)
def upsample(x: Value, *, scales: Sequence[float], mode: str = "nearest") -> Value:
    return resize_10(x, ops.constant(scales, F32), mode=mode)

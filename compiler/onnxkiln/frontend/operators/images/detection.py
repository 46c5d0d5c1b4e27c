"""Operators on boxes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from onnxkiln_passes.ir import control, irregular, ops, sizes
from onnxkiln_passes.ir.dtypes import F32, I64
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Size

from ...registry import Site, Static, converts
from ...values.containers import flat
from ..indices import along, checked_size, element, ramp, single, size_of
from ..layers.convolution import channels_first, channels_last
from ..tensors.arithmetic import like
from ..tensors.reductions import sum_over
from .warping import linear_taps, weighted_taps


def _corners(boxes: Value, centred: bool) -> Value:
    """The low corner and then the high one."""
    a, b = (ops.narrow(boxes, -1, k, 2) for k in (0, 2))
    ends = [a - b / 2, a + b / 2] if centred else [ops.minimum(a, b), ops.maximum(a, b)]
    return ops.concat(ends, -1)


@converts("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Static = (),
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    batch, classes, count = scores.shape
    boxes = ops.require_shape(boxes, [batch, count, 4], "a size of the boxes")
    control.check(sizes.less(count, 2**32), "{0} boxes are too many", count)
    limit = checked_size(sizes.clamp(single(most or (0,)), 0, count))
    allowed = ops.constant(0, F32) if iou_threshold is None else iou_threshold
    thresholds = [allowed] if score_threshold is None else [allowed, score_threshold]
    taken = irregular.suppress(
        _corners(boxes.astype(F32), bool(center_point_box)),
        scores.astype(F32),
        *(ops.reshape(x.astype(F32), ()) for x in thresholds),
        most=limit,
    )
    places = ops.unsqueeze(ops.nonzero(flat(taken >= 0)), [1])
    per_class, per_image = (ops.from_size(sizes.maximum(n, 1)) for n in (limit, classes))
    pairs = places / per_class
    images, labels = pairs / per_image, ops.apply("rem", pairs, per_image)
    return ops.concat([images, labels, ops.gather(flat(taken), places)], 1)


def _per_region(regions: Size, pool: Callable[[Size], Value]) -> Value:
    """Stacks each region's [height, width, channels]."""
    return channels_first(control.loop(regions, [], lambda k: control.Iteration([], [pool(k)]))[0])


def _ceil_size(x: Value) -> Size:
    return size_of(ops.maximum(ops.apply("ceil", x), 0))


@converts("RoiAlign")
def roi_align(
    x: Value,
    rois: Value,
    images: Value,
    *,
    node: Site,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    require(mode in ("avg", "max"), f"{mode!r} is not a mode")
    centred = node.opset >= 16 and coordinate_transformation_mode == "half_pixel"
    (_, _, *space), pixels = x.shape, channels_last(ops.widen(x))
    rois = ops.require_shape(ops.widen(rois), [images.shape[0], 4], "a size of the regions")
    rois = rois * spatial_scale - 0.5 * centred

    def pool(region: Size) -> Value:
        """Samples lie on the axes [rows of bins, columns of bins, rows in a bin, columns in it]."""
        box, taps, samples = element(rois, region), [], []
        for axis, bins in enumerate((output_height, output_width)):
            start, end = element(box, 1 - axis), element(box, 3 - axis)
            extent = (end - start if centred else ops.maximum(end - start, 1)) / bins
            samples.append(sampling_ratio if sampling_ratio > 0 else _ceil_size(extent))
            inner = ramp(samples[-1], 2 + axis, 4).astype(box.dtype) + 0.5
            place = start + ramp(bins, axis, 4).astype(box.dtype) * extent
            place = place + inner * extent / ops.from_size(samples[-1], box.dtype)
            last = ops.from_size(space[axis] - 1, box.dtype)
            near = (place >= -1) & (place <= last + 1)
            around = linear_taps(ops.clamp(place, 0, last))
            taps.append([tap._replace(inside=near) for tap in around])
        first, *others = weighted_taps(pixels, [element(images, region)], taps)
        if mode == "max":
            peak = ops.reduce(reduce(ops.maximum, others, first), "max", [2, 3])
            pooled = ops.where(ops.from_size(sizes.product(samples)) > 0, peak, 0)
        else:
            count = ops.from_size(sizes.maximum(sizes.product(samples), 1), box.dtype)
            pooled = sum_over(sum(others, first), [2, 3]) / count
        return ops.squeeze(pooled, [2, 3])

    return like(_per_region(images.shape[0], pool), x)


@converts("MaxRoiPool")
def max_roi_pool(
    x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Value:
    pixels, rois = channels_last(x), ops.widen(ops.require_shape(rois, [rois.shape[0], 5]))

    def pool(region: Size) -> Value:
        box = element(rois, region)
        scaled = box * spatial_scale
        whole = ops.apply("floor", abs(scaled) + 0.5)
        whole = ops.where(scaled < 0, -whole, whole)
        part, filled = ops.gather(pixels, element(box, 0).astype(I64)), ops.constant(True)
        for axis, bins in enumerate(pooled_shape):
            start, size = element(whole, 2 - axis), ops.from_size(x.shape[2 + axis])
            extent = ops.maximum(element(whole, 4 - axis) - start + 1, 1) / bins
            place = ramp(bins, 0, 2).astype(box.dtype)
            low = ops.clamp((ops.apply("floor", place * extent) + start).astype(I64), 0, size)
            high = ops.clamp((ops.apply("ceil", (place + 1) * extent) + start).astype(I64), 0, size)
            reach = _ceil_size(ops.reduce(high - low, "max", [0]).astype(box.dtype))
            # A short bin reads its last element again.
            taps = ops.maximum(ops.minimum(low + ramp(reach), high - 1), 0)
            seen = ops.gather(part, taps, axis=axis)
            part = ops.collapse(seen, "max", [axis + 1])
            filled = filled & along(low < high, axis, 3)
        return ops.where(filled, part, 0)

    return _per_region(rois.shape[0], pool)

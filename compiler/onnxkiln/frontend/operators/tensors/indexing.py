"""Operators that read or write at positions held in a tensor."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from onnxkiln_passes.ir import ops, sizes
from onnxkiln_passes.ir.dtypes import BOOL, I64
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value

from ...control import flow
from ...registry import converts
from ...values.containers import flat
from ..indices import along, element, ramp
from .arithmetic import floor_mod, like


@converts("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.gather(x, indices, axis=axis)


@converts("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.take_along_axis(x, indices, axis)


def _coordinates(indices: Value, depth: int) -> list[Value]:
    indices = ops.require_shape(indices, (*indices.shape[:-1], depth), "the indices' last size")
    return [element(indices, k, -1) for k in range(depth)]


@converts("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> flow.Choice:
    batches = [ramp(indices.shape[k], k, indices.rank - 1) for k in range(batch_dims)]

    def build(depth: int) -> list[Value]:
        return [ops.gather(x, *batches, *_coordinates(indices, depth))]

    depths = range(0 if indices.shape[-1] == 0 else 1, x.rank - batch_dims + 1)
    return flow.by_size(indices.shape[-1], depths, "the indices' last size", build)


def _scattered(write: Callable[..., Value], x: Value, updates: Value, reduction: str) -> Value:
    """`write(x, updates, combine=...)` for one of ONNX's reductions."""
    if reduction == "mean":
        wide = I64 if x.dtype.is_integer else ops.widen(x).dtype
        sums = write(x.astype(wide), updates.astype(wide), combine="add")
        counts = write(*(ops.full(y.shape, 1, wide) for y in (x, updates)), combine="add")
        return like((sums - floor_mod(sums, counts) if wide is I64 else sums) / counts, x)
    require(reduction in ("none", "add", "mul", "max", "min"), f"{reduction!r} is not a reduction")
    if x.dtype is BOOL:
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    return write(x, updates, combine=None if reduction == "none" else reduction)


@converts("Scatter", "ScatterElements")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return _scattered(
        partial(ops.put_along_axis, indices=indices, axis=axis), x, updates, reduction
    )


@converts("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    depth = x.rank + indices.rank - 1 - updates.rank
    require(0 <= depth <= x.rank, f"the updates cannot have {updates.rank} axes")

    def write(x: Value, updates: Value, combine: str | None) -> Value:
        if places := _coordinates(indices, depth):
            return ops.scatter(x, updates, *places, combine=combine)
        whole = ops.full(indices.shape[:-1], 0, I64)
        return ops.squeeze(ops.scatter(ops.unsqueeze(x, [0]), updates, whole, combine=combine), [0])

    return _scattered(write, x, updates, reduction)


@converts("TensorScatter")
def tensor_scatter(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    require(mode in ("linear", "circular"), f"{mode!r} is not a mode")
    axis = ops.normalize_axis(axis, cache.rank)
    require(axis > 0, "the sequence axis must come after the batch")
    *outer, place = (ramp(update.shape[k], k, axis + 1) for k in range(axis + 1))
    if starts is not None:
        place = place + along(starts, 0, axis + 1)
    if mode == "circular":
        place = floor_mod(place, ops.from_size(cache.shape[axis]))
    return ops.scatter(cache, update, *outer, place)


@converts("NonZero")
def non_zero(x: Value) -> Value:
    found = ops.nonzero(flat(x if x.dtype is BOOL else ~ops.equal(x, 0)))
    if not x.rank:
        return ops.full([0, found.count], 0, I64)
    rows = []
    for axis in range(x.rank):
        stride = sizes.product(x.shape[axis + 1 :])
        row = found if stride == 1 else found / ops.from_size(sizes.maximum(stride, 1))
        if any(size != 1 for size in x.shape[:axis]):
            row = ops.apply("rem", row, ops.from_size(sizes.maximum(x.shape[axis], 1)))
        rows.append(ops.unsqueeze(row, [0]))
    return ops.concat(rows, 0)


@converts("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x = flat(x) if axis is None else x
    reach = sizes.minimum(condition.shape[0], x.shape[axis or 0])
    return ops.gather(x, ops.nonzero(ops.narrow(condition, 0, 0, reach)), axis=axis or 0)

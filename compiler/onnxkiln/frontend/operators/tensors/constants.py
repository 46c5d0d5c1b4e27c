"""Operators that make a tensor, or pass one on."""

from __future__ import annotations

from typing import Any

from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.dtypes import F32, F64, I64
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Size

from ...reading.tensors import dtype_of
from ...registry import Site, Static, converts
from ...values.containers import Item
from ..indices import along, checked_size, ramp, shortened, single, size_of
from .arithmetic import like


@converts("Constant")
def constant(*, node: Site, **attributes: Any) -> Value:
    require(len(attributes) == 1, "it needs exactly one attribute")
    ((name, value),) = attributes.items()
    if isinstance(value, Value):
        return value
    if name == "value_string":
        return ops.reshape(node.strings.constant([value]), ())
    if name == "value_strings":
        return node.strings.constant(value)
    return ops.constant(value, F32 if name.startswith("value_float") else I64)


@converts("Identity")
def identity(x: Item) -> Item:
    return x


@converts("Shape")
def shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return ops.constant(x.shape[start:end], I64)


@converts("Size")
def size(x: Value) -> Value:
    return ops.from_size(x.count)


@converts("ConstantOfShape")
def constant_of_shape(shape: Static, *, value: Value | None = None) -> Value:
    fill = ops.constant(0, F32) if value is None else ops.reshape(value, ())
    return ops.expand(fill, [checked_size(size) for size in shape])


@converts("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    rows, columns = x.shape
    diagonal = ops.equal(ramp(rows, 0, 2) + k, ramp(columns, 1, 2))
    return diagonal.astype(x.dtype if dtype is None else dtype_of(dtype))


def step_count(span: Size, step: Size) -> Size:
    """How many steps, of either sign, start within `span` of the first."""
    control.check(1 - sizes.equal(step, 0), "a step must not be zero")
    direction = 1 - 2 * sizes.less(step, 0)
    count = sizes.maximum(sizes.ceil_divide(span * direction, sizes.maximum(step, -step)), 0)
    return shortened(count)


@converts("Range")
def range_(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    start, limit, delta = (ops.reshape(x, ()) for x in (start, limit, delta))
    if start.dtype.is_integer:
        (first,), (last,), (step,) = map(ops.to_sizes, (start, limit, delta))
        count = step_count(last - first, step)
    else:
        steps = (limit.astype(F64) - start.astype(F64)) / delta.astype(F64)
        usable = single(ops.to_sizes(abs(steps) < sizes.LARGEST))
        control.check(usable, "a Range has a step of zero, or too many elements")
        count = size_of(ops.maximum(ops.apply("ceil", steps), 0))
    return like(
        ramp(count).astype(ops.widen(start).dtype) * ops.widen(delta) + ops.widen(start), start
    )


@converts("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    count = size_of(depth)
    axis = ops.normalize_axis(axis, indices.rank + 1)
    hot = ops.unsqueeze(indices.astype(I64), [axis])
    hot = ops.where(hot < 0, hot + ops.from_size(count), hot)
    off, on = (ops.narrow(ops.reshape(values, [2]), 0, k, 1) for k in (0, 1))
    return ops.where(ops.equal(hot, along(ramp(count), axis, hot.rank)), on, off)

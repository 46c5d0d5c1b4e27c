"""Operators that sort."""

from __future__ import annotations

from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.dtypes import BOOL, I64, STRING, U8
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Size

from ...registry import Static, converts
from ...values.containers import flat
from ..indices import checked_size, element, ramp, single


@converts("TopK")
def top_k_1(x: Value, *, k: int, axis: int = -1) -> tuple[Value, Value]:
    return top_k(x, (k,), axis=axis)


@converts("TopK", since=10)
def top_k(
    x: Value, k: Static, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    order = ops.sort(ops.move_axis(x, axis, -1), checked_size(single(k)), descending=bool(largest))
    order = ops.move_axis(order, -1, axis)
    return ops.take_along_axis(x, order, axis), order


def _row_order(rows: Value) -> Value:
    """The order of a matrix's rows, by stable sorts from the last column to the first."""
    height, width = rows.shape
    if width == 1:
        return ops.sort(flat(rows))

    def by_column(step: Size, order: Value) -> control.Iteration:
        keys = ops.gather(element(rows, width - 1 - step, 1), order)
        return control.Iteration([ops.gather(order, ops.sort(keys))])

    return control.loop(width, [ramp(height)], by_column)[0]


def _inverse(order: Value) -> Value:
    return ops.scatter(ops.full(order.shape, 0, I64), ramp(order.count), order)


@converts("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    x, axis = (flat(x), 0) if axis is None else (x, ops.normalize_axis(axis, x.rank))
    if x.dtype is STRING and sorted:
        (keys,) = control.host("rank_strings", [x], [(I64, x.shape)], {})
    else:
        keys = x.bitcast(I64) if x.dtype is STRING else x.astype(U8) if x.dtype is BOOL else x
    keys = ops.move_axis(keys, axis, 0)
    height = keys.shape[0]
    rows = ops.reshape(keys, [height, sizes.product(keys.shape[1:])])
    order = _row_order(rows)
    here, before = (
        ops.gather(rows, ops.gather(order, ops.maximum(ramp(height) - k, 0))) for k in (0, 1)
    )
    same = ops.equal(here, before) | ~(ops.equal(here, here) | ops.equal(before, before))
    opens = flat(ops.reduce(~same, "max", [1])) | ops.equal(ramp(height), 0)
    starts = ops.nonzero(opens)
    ends = ops.concat([starts, ops.reshape(ops.from_size(height), [1])], 0)
    first, counts = ops.gather(order, starts), ops.narrow(ends, 0, 1, starts.count) - starts
    groups = ops.gather(ops.cumulate(opens.astype(I64), "add", 0) - 1, _inverse(order))
    if not sorted:
        appearance = ops.sort(first)
        first, counts = ops.gather(first, appearance), ops.gather(counts, appearance)
        groups = ops.gather(_inverse(appearance), groups)
    return ops.gather(x, first, axis=axis), first, groups, counts

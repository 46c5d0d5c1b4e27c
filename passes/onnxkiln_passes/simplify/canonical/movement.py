"""Merges and cancels ops that only move elements."""

from __future__ import annotations

import numpy as np

from ...analysis.regroup import factors
from ...ir import control, ops, sizes
from ...ir import primitives as p
from ...ir.errors import INDEX_OUT_OF_RANGE
from ...ir.graph import Node, Value
from ...ir.primitives import Axes, Pads, put, take
from ...ir.sizes import Shape, Size
from ...patterns import is_scalar, made_by, moves_only_ones, private, repeated, reshaped, transposed
from ...rewrite import node_rule, rule

# Rules look inside no longer concat, or many slices or appends would take quadratic time.
_MOST_PARTS = 32


@rule(p.reshape, p.relabel, p.broadcast)
def drop_same_shape(x: Value, *, shape: Shape) -> Value | None:
    return x if x.shape == shape else None


@node_rule(p.reshape, p.relabel, p.transpose, p.slice, p.broadcast)
def move_nothing_of_a_repeated_scalar(node: Node) -> Value | None:
    match node.operands[0].producer:
        case Node(p.broadcast, [x]) if is_scalar(x):
            return repeated(reshaped(x, ()), node.result.shape)
    return None


@rule(p.transpose)
def merge_transposes(x: Value, *, perm: Axes) -> Value | None:
    match x.producer:
        case Node(p.transpose, [source], {"perm": first}):
            return transposed(source, take(first, perm))
    return None


@rule(p.transpose)
def transpose_of_ones_is_reshape(x: Value, *, perm: Axes) -> Value | None:
    return reshaped(x, take(x.shape, perm)) if moves_only_ones(x.shape, perm) else None


@rule(p.reshape, p.relabel)
def merge_reshapes(x: Value, *, shape: Shape) -> Value | None:
    match x.producer:
        # A relabel that makes the counts provably equal also makes the indices simple.
        case Node(p.reshape | p.relabel, [source]) if source.count == sizes.product(shape):
            return reshaped(source, shape)
    return None


@rule(p.relabel)
def merge_relabel(x: Value, *, shape: Shape) -> Value | None:
    match x.producer:
        case Node(p.relabel, [source]):
            return p.relabel(source, shape=shape)
        case Node(p.slice, [source], {"starts": starts, "steps": steps}):
            return p.slice(source, starts=starts, steps=steps, shape=shape)
        case Node(p.iota, [], {"axis": axis}):
            return p.iota(shape=shape, axis=axis)
    return None


@rule(p.reshape)
def reshape_before_transpose(x: Value, *, shape: Shape) -> Value | None:
    """Where the axes that the reshape joins are neighbours before the transpose too."""
    if not (inner := made_by(x, p.transpose)) or (parts := factors(x.shape, shape)) is None:
        return None
    stored = sorted(parts, key=lambda part: inner.attrs["perm"][part.old])
    order = list(dict.fromkeys(part.new for part in stored))
    if stored != sorted(parts, key=lambda part: order.index(part.new)):
        return None
    for axis, size in enumerate(shape):
        if size == 1:  # Next to the axis before it, which a later broadcast and join will want.
            order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
    return transposed(reshaped(inner.operands[0], take(shape, order)), p.inverse(order))


def repeats_only_ones(x: Value, shape: Shape) -> bool:
    return all(own in (1, size) for own, size in zip(reversed(x.shape), reversed(shape)))


@rule(p.broadcast)
def merge_broadcasts(x: Value, *, shape: Shape) -> Value | None:
    match x.producer:
        case Node(p.broadcast, [source]) if repeats_only_ones(source, x.shape):
            return p.broadcast(source, shape=shape)
    return None


@rule(p.broadcast)
def broadcast_of_ones_is_reshape(x: Value, *, shape: Shape) -> Value | None:
    return reshaped(x, shape) if (1,) * (len(shape) - x.rank) + x.shape == shape else None


@rule(p.slice)
def drop_whole_slice(x: Value, *, starts: Shape, steps: Shape, shape: Shape) -> Value | None:
    forward = all(step == 1 or size == 1 for step, size in zip(steps, shape))
    return x if shape == x.shape and forward and all(start == 0 for start in starts) else None


@rule(p.slice)
def merge_slices(x: Value, *, starts: Shape, steps: Shape, shape: Shape) -> Value | None:
    match x.producer:
        case Node(p.slice, [source], {"starts": offsets, "steps": strides}):
            starts = tuple(a + b * stride for a, b, stride in zip(offsets, starts, strides))
            steps = tuple(a * b for a, b in zip(steps, strides))
            return p.slice(source, starts=starts, steps=steps, shape=shape)
    return None


@rule(p.slice)
def slice_one_part(x: Value, *, starts: Shape, steps: Shape, shape: Shape) -> Value | None:
    match x.producer:
        case Node(p.concat, parts, {"axis": axis}) if (
            steps[axis] == 1 and len(parts) <= _MOST_PARTS
        ):
            start = starts[axis]
            for part in parts:
                if sizes.at_most(0, start) and sizes.at_most(start + shape[axis], part.shape[axis]):
                    return p.slice(part, starts=put(starts, axis, start), steps=steps, shape=shape)
                start -= part.shape[axis]
    return None


@rule(p.concat)
def flatten_concats(*parts: Value, axis: int) -> Value | None:
    flat: list[Value] = []
    for part in parts:
        inner = private(part, p.concat)
        nested = inner and inner.attrs["axis"] == axis and len(inner.operands) < _MOST_PARTS
        flat += inner.operands if inner and nested else [part] * (part.shape[axis] != 0)
    if len(flat) == 1:
        return flat[0]
    return p.concat(*flat, axis=axis) if flat and tuple(flat) != parts else None


@rule(p.pad)
def drop_empty_pad(x: Value, fill: Value, *, pads: Pads) -> Value | None:
    return x if all(pair == (0, 0) for pair in pads) else None


def _progression(indices: Value) -> tuple[Size, int] | None:
    """The first index and the step, if constant indices are evenly spaced and of one sign."""
    data = indices.data
    if data is None or not data.size or not indices.dtype.is_integer:
        return None
    if data.dtype == object:
        return (data.flat[0], 1) if data.size == 1 else None
    items = data.reshape(-1).astype(np.int64)
    steps = np.unique(np.diff(items)) if data.size > 1 else [1]
    if len(steps) > 1 or steps[0] == 0 or (items[0] < 0) != (items[-1] < 0):
        return None
    return int(items[0]), int(steps[0])


@rule(p.gather)
def gather_of_range_is_slice(x: Value, *indices: Value, axis: int) -> Value | None:
    if len(indices) != 1 or (found := _progression(indices[0])) is None:
        return None
    (first, step), count, size = found, indices[0].count, x.shape[axis]
    start = first + size * sizes.less(first, 0)
    # They have one sign, so the one that is furthest from zero decides.
    furthest = step * (count - 1) if isinstance(first, int) and (first < 0) == (step < 0) else 0
    fits = sizes.all_of([sizes.less(-1, start + furthest), sizes.less(start + furthest, size)])
    if fits == 0:
        return None
    control.check(fits, INDEX_OUT_OF_RANGE, first + furthest, size)
    shape = (*x.shape[:axis], *indices[0].shape, *x.shape[axis + 1 :])
    return reshaped(ops.narrow(x, axis, start, count, step), shape)


RULES = (
    drop_same_shape,
    move_nothing_of_a_repeated_scalar,
    merge_transposes,
    transpose_of_ones_is_reshape,
    merge_reshapes,
    merge_relabel,
    reshape_before_transpose,
    merge_broadcasts,
    broadcast_of_ones_is_reshape,
    drop_whole_slice,
    merge_slices,
    slice_one_part,
    flatten_concats,
    drop_empty_pad,
    gather_of_range_is_slice,
)

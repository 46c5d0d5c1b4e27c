"""Sequences and optional values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import onnx

from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.builder import current
from onnxkiln_passes.ir.dtypes import BOOL, I64
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.primitives import put
from onnxkiln_passes.ir.sizes import Shape, Size
from onnxkiln_passes.patterns import number
from onnxkiln_passes.simplify.canonical.arithmetic import unrepeated

from ..control import flow, loops
from ..control.subgraph import Subgraph
from ..ports import declared_form
from ..reading.tensors import dtype_of
from ..registry import Static, converts
from ..values.containers import Form, Item, Maybe, as_maybe, flat
from ..values.sequences import (
    Listed,
    Packed,
    Tensors,
    compacted,
    erased,
    inserted,
    item_at,
    rank_at,
)
from ..values.unranked import Outline, Tensor, filled_in, read_size
from .control_flow import tensors
from .indices import checked_position, checked_size, element, ramp, single
from .tensors.reductions import sum_over
from .tensors.shapes import concat
from .tensors.slicing import split_into

# A split into more parts than this is packed, so that the program stays small.
_MOST_LISTED = 256


def _read_sizes(x: Value) -> Shape:
    return tuple(map(checked_size, ops.to_sizes(x)))


@converts("SequenceEmpty")
def sequence_empty(*, dtype: int = onnx.TensorProto.FLOAT) -> Listed:
    return Listed(dtype_of(dtype))


@converts("SequenceConstruct")
def sequence_construct(*items: Tensor) -> Tensors:
    empty: Tensors = Listed(items[0].dtype)
    return reduce(sequence_insert, items, empty)


@converts("SequenceLength")
def sequence_length(sequence: Tensors) -> Value:
    return ops.from_size(sequence.length)


@converts("SequenceAt")
def sequence_at(sequence: Tensors, position: Static) -> Tensor:
    return item_at(sequence, checked_position(single(position), sequence.length, "position"))


@converts("SequenceInsert")
def sequence_insert(sequence: Tensors, x: Tensor, position: Static = ()) -> Tensors:
    length = sequence.length
    place = checked_position(single(position), length, "position", end=1) if position else length
    return inserted(sequence, place, *tensors([x]))


@converts("SequenceErase")
def sequence_erase(sequence: Tensors, position: Static = (-1,)) -> Tensors:
    return erased(sequence, checked_position(single(position), sequence.length, "position"))


def _append_each(
    count: Size, outputs: flow.Items, body: Callable[[Size], flow.Items]
) -> list[Item]:
    def step(index: Size, *carried: Tensors) -> loops.Step:
        made = zip(carried, tensors(body(index)), strict=True)
        return loops.Step([sequence_insert(sequence, x) for sequence, x in made])

    return loops.loop(count, outputs, step)


@converts("SequenceMap")
def sequence_map(first: Tensors, *others: Item, body: Subgraph) -> tuple[Item, ...]:
    count = first.length
    for other in others:
        if isinstance(other, Tensors):
            message = "the sequences have {0} and {1} items"
            control.check(sizes.equal(count, other.length), message, count, other.length)

    def one(index: Size) -> flow.Items:
        return body(*(item_at(x, index) if isinstance(x, Tensors) else x for x in (first, *others)))

    if isinstance(count, int) and 0 < count <= _MOST_LISTED:
        rows = [tensors(one(index)) for index in range(count)]
        return tuple(sequence_construct(*column) for column in zip(*rows))
    # For the types alone.
    trial = flow.Arm(1).build(lambda: one(current().function.fresh_symbol()))
    trial.block.unlink()
    return tuple(_append_each(count, [Listed(x.dtype) for x in tensors(trial.items)], one))


@converts("SplitToSequence")
def split_to_sequence(
    x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Item:
    axis = ops.normalize_axis(axis, x.rank)
    length = x.shape[axis]
    if split is not None and split.rank and isinstance(split.count, int):
        return Listed(x.dtype, split_into(x, axis, ops.to_sizes(split)))
    if split is not None and split.rank:
        lengths = flat(split.astype(I64))
        (total,), (least,) = (ops.to_sizes(ops.reduce(lengths, f, [0])) for f in ("add", "min"))
        fits = sizes.all_of([sizes.equal(total, length), sizes.less(-1, sizes.minimum(least, 0))])
        control.check(fits, "the parts must add up to {0}, and none be negative", length)
        starts, count = ops.cumulate(lengths, "add", 0) - lengths, lengths.count
        repeated = number(unrepeated(split))

        def bounds(index: Size) -> Shape:
            length = read_size(lengths, index) if repeated is None else max(int(repeated), 0)
            return read_size(starts, index), length
    else:
        each = 1 if split is None else single(_read_sizes(split))
        control.check(sizes.less(0, each), "the parts' length must be positive")
        count = sizes.ceil_divide(length, each)

        def bounds(index: Size) -> Shape:
            return index * each, 1 if each == 1 else sizes.minimum(each, length - index * each)

    def part(index: Size) -> list[Value]:
        piece = ops.narrow(x, axis, *bounds(index))
        return [piece if keepdims or split is not None else ops.squeeze(piece, [axis])]

    if isinstance(count, int) and count <= _MOST_LISTED:
        return Listed(x.dtype, tuple(part(index)[0] for index in range(count)))
    return _append_each(count, [Listed(x.dtype)], part)[0]


@converts("ConcatFromSequence")
def concat_from_sequence(sequence: Tensors, *, axis: int, new_axis: int = 0) -> Value | flow.Choice:
    control.check(sizes.less(0, sequence.length), "the sequence is empty")
    if isinstance(sequence, Listed):
        items = sequence.items
        if new_axis:
            return ops.concat([ops.unsqueeze(x, [axis]) for x in items], axis)
        return concat(*items, axis=axis)
    packed = compacted(sequence)

    def joined(outline: Outline) -> list[Value]:
        return [_joined(packed, outline, axis, new_axis)]

    return flow.by_outline(rank_at(packed, 0), packed.outlines, joined)


def _joined(sequence: Packed, outline: Outline, axis: int, new_axis: int) -> Value:
    """`outline` is that of the first item."""
    count, shapes = sequence.length, sequence.shapes
    shape, first = filled_in(outline, shapes), element(shapes, 0)
    axis = ops.normalize_axis(axis, len(shape) + new_axis)
    differs = ~ops.equal(shapes, first) & ~ops.equal(ramp(first.count), -1 if new_axis else axis)
    differs = differs | ~ops.equal(shapes < 0, first < 0)
    clash = single(ops.to_sizes(ops.reduce(differs, "max", [0, 1])))
    control.check(1 - clash, "the shapes of the sequence's tensors differ")
    if new_axis:
        return ops.move_axis(ops.reshape(sequence.values, [count, *shape]), 0, axis)
    lengths = element(shapes, axis, 1)
    total = single(_read_sizes(sum_over(lengths, [0])))
    if axis == 0:
        return ops.reshape(sequence.values, put(shape, 0, total))
    # The values are rows of the axes after `axis`. Find the item that each result row lies in.
    outer, ends = sizes.product(shape[:axis]), ops.cumulate(lengths, "add", 0)
    borders = ops.scatter(
        ops.full([total + 1], 0, I64), ops.full([count], 1, I64), ends, combine="add"
    )
    owner = ops.narrow(ops.cumulate(borders, "add", 0), 0, 0, total)
    length, start = ops.gather(lengths, owner), ops.gather(ends - lengths, owner)
    row = start * ops.from_size(outer - 1) + ramp(outer, 0, 2) * length + ramp(total)
    rows = ops.reshape(sequence.values, [outer * total, *shape[axis + 1 :]])
    return ops.reshape(ops.gather(rows, row), put(shape, axis, total))


@converts("Optional")
def optional(value: Item | None = None, *, type: onnx.TypeProto | None = None) -> Maybe | Form:
    if value is not None:
        return as_maybe(value)
    require(type is not None, "it needs an input or a type")
    assert type is not None
    return replace(declared_form(type), rank=None, optional=True)


@converts("OptionalHasElement")
def optional_has_element(value: Item | None = None) -> Value:
    return ops.from_size(0 if value is None else as_maybe(value).present, BOOL)


@converts("OptionalGetElement")
def optional_get_element(value: Item) -> Item:
    maybe = as_maybe(value)
    control.check(maybe.present, "the optional value is absent")
    return maybe.value

"""Sequences and optional values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import TypeAlias

import onnx

from onnxkiln_passes.canonical.arithmetic import unrepeated
from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.builder import current
from onnxkiln_passes.ir.dtypes import BOOL, I64
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.primitives import put
from onnxkiln_passes.ir.sizes import Shape, Size
from onnxkiln_passes.patterns import number

from .. import flow
from ..containers import Form, Item, Listed, Maybe, Packed, as_maybe, flat, form_of, pack
from ..indices import checked_position, checked_size, element, ramp, single
from ..ports import declared_form
from ..registry import Static, converts
from ..tensors import dtype_of
from ..translator import Subgraph
from .control_flow import tensors
from .reductions import sum_over
from .slicing import split_into

Tensors: TypeAlias = Listed | Packed

# A split into more parts than this is packed, so that the program stays small.
_MOST_LISTED = 256


def _length(sequence: Tensors) -> Size:
    return len(sequence.items) if isinstance(sequence, Listed) else sequence.shapes.shape[0]


def _packed(sequence: Tensors) -> Packed:
    return pack(sequence, form_of(sequence).rank or 0)


def _read_sizes(x: Value) -> Shape:
    return tuple(map(checked_size, ops.to_sizes(x)))


def _read_shape(sequence: Packed, position: Size) -> Shape:
    shape = ops.to_sizes(element(sequence.shapes, position))
    whole = sizes.less(-1, shape[-1]) if shape else 1
    control.check(whole, "cannot read from a sequence whose tensors differ in rank")
    return tuple(map(checked_size, shape))


def _counts(shapes: Value) -> Value:
    return flat(ops.reduce(abs(shapes), "mul", [1]))


def _start(sequence: Packed, position: Size) -> Size:
    """Where an item's elements begin."""
    return single(_read_sizes(sum_over(_counts(ops.narrow(sequence.shapes, 0, 0, position)), [0])))


def _shared_sizes(sequence: Tensors) -> Sequence[Size | None]:
    if isinstance(sequence, Packed):
        return sequence.shared
    columns = zip_longest(*(x.shape for x in sequence.items))
    return [column[0] if len(set(column)) == 1 else None for column in columns]


def _item(sequence: Tensors, position: Size) -> Value:
    if isinstance(sequence, Listed) and isinstance(position, int):
        return sequence.items[position]
    packed = _packed(sequence)
    pairs = zip_longest(_read_shape(packed, position), _shared_sizes(sequence))
    shape = [read if shared is None else shared for read, shared in pairs]
    values = ops.narrow(packed.values, 0, _start(packed, position), sizes.product(shape))
    return ops.reshape(values, shape)


def _spliced(sequence: Tensors, begin: Size, end: Size, *new: Value) -> Tensors:
    """The sequence with `new` in place of the items from `begin` to `end`."""
    form, length = form_of(sequence), _length(sequence)
    require(all(x.dtype is form.dtype for x in new), f"the sequence holds {form.dtype.name}")
    if isinstance(sequence, Listed) and isinstance(begin, int) and isinstance(end, int):
        return Listed(form.dtype, (*sequence.items[:begin], *new, *sequence.items[end:]))
    rank = max([form.rank or 0, *(x.rank for x in new)])
    old, added = pack(sequence, rank), pack(Listed(form.dtype, new), rank)
    first, last = (old.values.count if k == length else _start(old, k) for k in (begin, end))

    def joined(x: Value, begin: Size, middle: Value, end: Size) -> Value:
        rest = ops.name_size(x.shape[0] - end)
        return ops.concat([ops.narrow(x, 0, 0, begin), middle, ops.narrow(x, 0, end, rest)], 0)

    return Packed(
        joined(old.values, first, added.values, last), joined(old.shapes, begin, added.shapes, end)
    )


@converts("SequenceEmpty")
def sequence_empty(*, dtype: int = onnx.TensorProto.FLOAT) -> Listed:
    return Listed(dtype_of(dtype))


@converts("SequenceConstruct")
def sequence_construct(*items: Value) -> Tensors:
    return _spliced(Listed(items[0].dtype), 0, 0, *items)


@converts("SequenceLength")
def sequence_length(sequence: Tensors) -> Value:
    return ops.from_size(_length(sequence))


@converts("SequenceAt")
def sequence_at(sequence: Tensors, position: Static) -> Value:
    return _item(sequence, checked_position(single(position), _length(sequence), "position"))


@converts("SequenceInsert")
def sequence_insert(sequence: Tensors, x: Value, position: Static = ()) -> Tensors:
    length = _length(sequence)
    place = checked_position(single(position), length, "position", end=1) if position else length
    return _spliced(sequence, place, place, x)


@converts("SequenceErase")
def sequence_erase(sequence: Tensors, position: Static = (-1,)) -> Tensors:
    place = checked_position(single(position), _length(sequence), "position")
    return _spliced(sequence, place, place + 1)


def _append_each(
    count: Size, outputs: flow.Items, body: Callable[[Size], flow.Items]
) -> list[Item]:
    def step(index: Size, *carried: Tensors) -> flow.Step:
        made = zip(carried, tensors(body(index)), strict=True)
        return flow.Step([sequence_insert(sequence, x) for sequence, x in made])

    return flow.loop(count, outputs, step)


@converts("SequenceMap")
def sequence_map(first: Tensors, *others: Tensors | Value, body: Subgraph) -> tuple[Item, ...]:
    count = _length(first)
    for other in others:
        if not isinstance(other, Value):
            message = "the sequences have {0} and {1} items"
            control.check(sizes.equal(count, _length(other)), message, count, _length(other))

    def one(index: Size) -> flow.Items:
        return body(*(x if isinstance(x, Value) else _item(x, index) for x in (first, *others)))

    if isinstance(count, int) and 0 < count <= _MOST_LISTED:
        rows = [tensors(one(index)) for index in range(count)]
        return tuple(sequence_construct(*column) for column in zip(*rows))
    trial = flow.Traced(lambda: one(current().function.fresh_symbol()))  # For the types alone.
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
        usual: list[Size | None] = [None if repeated is None else max(int(repeated), 0)]

        def bounds(index: Size) -> Shape:
            return tuple(single(_read_sizes(element(v, index))) for v in (starts, lengths))
    else:
        each = 1 if split is None else single(_read_sizes(split))
        control.check(sizes.less(0, each), "the parts' length must be positive")
        count = sizes.ceil_divide(length, each)
        usual = [1 if each == 1 else None] if keepdims or split is not None else []

        def bounds(index: Size) -> Shape:
            return index * each, 1 if each == 1 else sizes.minimum(each, length - index * each)

    def part(index: Size) -> list[Value]:
        piece = ops.narrow(x, axis, *bounds(index))
        return [piece if keepdims or split is not None else ops.squeeze(piece, [axis])]

    if isinstance(count, int) and count <= _MOST_LISTED:
        return Listed(x.dtype, tuple(part(index)[0] for index in range(count)))
    (parts,) = _append_each(count, [Listed(x.dtype)], part)
    assert isinstance(parts, Packed)
    return replace(parts, shared=(*x.shape[:axis], *usual, *x.shape[axis + 1 :]))


@converts("ConcatFromSequence")
def concat_from_sequence(sequence: Tensors, *, axis: int, new_axis: int = 0) -> Value:
    count = _length(sequence)
    control.check(sizes.less(0, count), "the sequence is empty")
    if isinstance(sequence, Listed):
        items = sequence.items
        return ops.concat([ops.unsqueeze(x, [axis]) for x in items] if new_axis else items, axis)
    shapes, first = sequence.shapes, element(sequence.shapes, 0)
    shape = _read_shape(sequence, 0)
    axis = ops.normalize_axis(axis, len(shape) + new_axis)
    differs = ~ops.equal(shapes, first) & ~ops.equal(ramp(len(shape)), -1 if new_axis else axis)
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

"""Sequences of tensors. Adding or reading one costs time for that tensor, not for the others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeAlias

from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.builder import trace
from onnxkiln_passes.ir.control import Span
from onnxkiln_passes.ir.dtypes import I64, DType
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Shape, Size

from .unranked import Outlines, Tensor, Unranked, as_unranked, filled_in, merged, read_size


@dataclass(frozen=True)
class Listed:
    """A sequence whose length and ranks are known."""

    dtype: DType
    items: tuple[Value, ...] = ()

    @property
    def length(self) -> Size:
        return len(self.items)

    @property
    def outlines(self) -> Outlines:
        return merged(x.shape for x in self.items)


@dataclass(frozen=True)
class Packed:
    """Any sequence: its elements in one vector, and two tables with a row for each item."""

    values: Value
    shapes: Value  # A shape with fewer axes than the others ends in -1s.
    places: Value  # Where the item starts in `values`, and how many elements it has.
    outlines: Outlines
    in_order: bool = True  # Whether `values` is known to hold each item in turn, and no more.

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def length(self) -> Size:
        return self.shapes.shape[0]

    def span(self, position: Size) -> Span:
        return Span(self.values, *(read_size(self.places, 2 * position + k) for k in (0, 1)))


Tensors: TypeAlias = Listed | Packed


def highest_rank(outlines: Outlines) -> int:
    return max(map(len, outlines), default=0)


def _whole(x: Value) -> Span:
    return Span(x, 0, x.count)


def _table(rows: Sequence[Shape], width: int) -> Value:
    padded = [size for row in rows for size in (*row, *[-1] * (width - len(row)))]
    return ops.reshape(ops.constant(padded, I64), [len(rows), width])


def pack(sequence: Tensors, rank: int = 0) -> Packed:
    """The sequence, with room in its table for shapes of at least this rank."""
    rank = max(rank, highest_rank(sequence.outlines))
    if isinstance(sequence, Packed):
        return replace(sequence, shapes=ops.pad_to(sequence.shapes, 1, rank, -1))
    items, counts = sequence.items, [x.count for x in sequence.items]
    values = control.splice(list(map(_whole, items))) if items else ops.full([0], 0, sequence.dtype)
    places = _table(list(zip(accumulate((0, *counts)), counts)), 2)
    return Packed(values, _table([x.shape for x in items], rank), places, sequence.outlines)


def located(values: Value, shapes: Value, outlines: Outlines) -> Packed:
    """The sequence whose items lie in turn in `values`."""
    counts = ops.reduce(abs(shapes), "mul", [1])
    starts = ops.cumulate(counts, "add", 0) - counts
    return Packed(values, shapes, ops.concat([starts, counts], 1), outlines)


def compacted(sequence: Packed) -> Packed:
    """The same sequence, in order."""
    if sequence.in_order:
        return sequence

    def append(position: Size, done: Value) -> control.Iteration:
        return control.Iteration([control.splice([_whole(done), sequence.span(position)])])

    (values,) = control.loop(sequence.length, [ops.full([0], 0, sequence.dtype)], append)
    return located(values, sequence.shapes, sequence.outlines)


def rank_at(sequence: Packed, position: Size) -> Size:
    least, width = len(sequence.outlines[0]), len(sequence.outlines[-1])
    cells = [position * width + axis for axis in range(least, width)]
    entries = [read_size(sequence.shapes, cell, signed=True) for cell in cells]
    return ops.name_size(least + sizes.total(sizes.less(-1, entry) for entry in entries))


def item_at(sequence: Tensors, position: Size) -> Tensor:
    if isinstance(sequence, Listed) and isinstance(position, int):
        return sequence.items[position]
    require(sequence.outlines, "the sequence is empty")
    packed = pack(sequence)
    width, span = highest_rank(packed.outlines), packed.span(position)
    spans, row = [span], position * width
    if isinstance(sequence, Listed):  # Packing it would copy all the items for each one read.
        items = enumerate(sequence.items)
        spans = [Span(x, 0, sizes.equal(position, k) * x.count) for k, x in items]
    if len(packed.outlines) == 1:
        return control.splice(spans, filled_in(packed.outlines[0], packed.shapes, row))
    shape = control.splice([Span(packed.shapes, row, rank_at(packed, position))])
    return Unranked(control.splice(spans, (span.length,)), shape, packed.outlines)


def _with_row(table: Value, position: Size, row: Sequence[Span]) -> Value:
    length, width = table.shape
    after = Span(table, position * width, (length - position) * width)
    return control.splice([Span(table, 0, position * width), *row, after], (length + 1, width))


def _without_row(table: Value, position: Size) -> Value:
    length, width = table.shape
    after = Span(table, (position + 1) * width, (length - position - 1) * width)
    return control.splice([Span(table, 0, position * width), after], (length - 1, width))


def inserted(sequence: Tensors, position: Size, x: Tensor) -> Tensors:
    require(x.dtype is sequence.dtype, f"the sequence holds {sequence.dtype.name}")
    if isinstance(sequence, Listed) and isinstance(position, int) and isinstance(x, Value):
        return Listed(x.dtype, (*sequence.items[:position], x, *sequence.items[position:]))
    new = as_unranked(x)
    outlines = merged((*sequence.outlines, *new.outlines))
    width = highest_rank(outlines)
    old = pack(sequence, width)
    shape = [_whole(new.shape), Span(_table([()], width), 0, width - new.rank)]
    place = _table([(old.values.count, new.values.count)], 2)
    return Packed(
        control.splice([_whole(old.values), _whole(new.values)]),
        _with_row(old.shapes, position, shape),
        _with_row(old.places, position, [_whole(place)]),
        outlines,
        old.in_order and position == old.length,
    )


def erased(sequence: Tensors, position: Size) -> Tensors:
    if isinstance(sequence, Listed) and isinstance(position, int):
        return Listed(sequence.dtype, (*sequence.items[:position], *sequence.items[position + 1 :]))
    old = pack(sequence)
    gone = old.span(position)
    shapes, places = _without_row(old.shapes, position), _without_row(old.places, position)
    if old.in_order and position == old.length - 1:
        return Packed(
            control.splice([Span(old.values, 0, gone.start)]), shapes, places, old.outlines
        )
    return _swept(Packed(old.values, shapes, places, old.outlines, in_order=False))


def _swept(sequence: Packed) -> Packed:
    """The sequence, without the elements of erased items once those are the greater part."""
    used = read_size(ops.reduce(ops.narrow(sequence.places, 1, 1, 1), "add", [0]), 0)

    def storage(of: Packed) -> list[Value]:
        return [of.values, of.places]

    values, places = control.branch(
        sizes.less(2 * used, sequence.values.count),
        trace(lambda: storage(compacted(sequence))),
        trace(lambda: storage(sequence)),
    )
    return replace(sequence, values=values, places=places)

"""Tensors whose rank only a run decides."""

from __future__ import annotations

from collections.abc import Iterable, Set
from dataclasses import dataclass
from itertools import groupby
from typing import TypeAlias

from onnxkiln_passes.ir import control, ops, primitives
from onnxkiln_passes.ir.builder import current
from onnxkiln_passes.ir.control import Span
from onnxkiln_passes.ir.dtypes import I64, DType
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Shape, Size, Symbol
from onnxkiln_passes.ir.term import free_symbols

# Code is built for each rank that a tensor may have. Where nothing else bounds the rank, this does.
MOST_AXES = 8

Outline: TypeAlias = tuple[Size | None, ...]  # A shape, with None for each size that is not known.
Outlines: TypeAlias = tuple[Outline, ...]  # One for each possible rank, in rising order.


@dataclass(frozen=True)
class Unranked:
    """A tensor's elements in one vector, and its shape in another."""

    values: Value
    shape: Value
    outlines: Outlines

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def rank(self) -> Size:
        return self.shape.count

    def ranked(self, outline: Outline) -> Value:
        """The tensor, for a run in which it has the rank of `outline`."""
        return primitives.reshape(self.values, shape=filled_in(outline, self.shape))


Tensor: TypeAlias = Value | Unranked


def as_unranked(x: Tensor) -> Unranked:
    if isinstance(x, Unranked):
        return x
    return Unranked(ops.reshape(x, [x.count]), ops.constant(x.shape, I64), (x.shape,))


def simplest(x: Unranked) -> Tensor:
    return x.ranked(x.outlines[0]) if len(x.outlines) == 1 else x


def outlines_of(x: Tensor) -> Outlines:
    return x.outlines if isinstance(x, Unranked) else (x.shape,)


def merged(outlines: Iterable[Outline], hidden: Set[Symbol] = frozenset()) -> Outlines:
    """What the outlines of each rank have in common, without the `hidden` symbols."""

    def shared(*column: Size | None) -> Size | None:
        alike = len(set(column)) == 1 and hidden.isdisjoint(free_symbols(column[0]))
        return column[0] if alike else None

    groups = groupby(sorted(outlines, key=len), key=len)
    return tuple(tuple(shared(*column) for column in zip(*group)) for _, group in groups)


def read_size(table: Value, position: Size, *, signed: bool = False) -> Size:
    """One element of an int64 tensor. The host reads it, so no kernel runs."""
    if table.data is not None and isinstance(position, int):
        return ops.to_sizes(ops.narrow(ops.reshape(table, [table.count]), 0, position, 1))[0]

    def read() -> Size:
        return control.bind_dim(control.splice([Span(table, position, 1)]), signed=signed)

    return current().once((table, position, signed), read)


def filled_in(outline: Outline, table: Value, start: Size = 0) -> Shape:
    """`outline`, with the sizes that it lacks read from a shape at `start` in `table`."""
    return tuple(read_size(table, start + k) if n is None else n for k, n in enumerate(outline))

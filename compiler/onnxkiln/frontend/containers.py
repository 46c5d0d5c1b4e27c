"""The values of a graph that are not plain tensors, and the tensors that stand for them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from onnxkiln_passes.ir import ops
from onnxkiln_passes.ir.dtypes import BOOL, I64, DType
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Size


@dataclass(frozen=True)
class Listed:
    """A sequence whose length is known."""

    dtype: DType
    items: tuple[Value, ...] = ()


@dataclass(frozen=True)
class Packed:
    """A sequence of any length: all its elements in one vector, and a row for each shape.

    A shape with fewer axes than the others ends in -1s.
    """

    values: Value
    shapes: Value
    shared: Sequence[Size | None] = ()  # On each axis, the size that all items are known to have.


@dataclass(frozen=True)
class Unranked:
    """An output whose rank depends on the run: its elements in one vector, and its shape."""

    values: Value
    shape: Value


@dataclass(frozen=True)
class Map:
    """An input: two vectors of one length."""

    keys: Value
    values: Value


@dataclass(frozen=True)
class ZipMap:
    """An output: one dictionary for each row of float32 `scores`."""

    scores: Value
    labels: Sequence[int | str]


@dataclass(frozen=True)
class Maybe:
    """An optional value."""

    present: Size
    value: Item


@dataclass(frozen=True)
class Form:
    """An item's type without its sizes. As an item, it is an optional value that is absent."""

    kind: str  # As a Port's.
    dtype: DType
    rank: int | None  # None while there is no tensor to have one.
    optional: bool = False
    labels: tuple[int | str, ...] = ()

    def __str__(self) -> str:
        return f"a {self.kind} of {self.dtype.name} with {self.rank} axes"


Item: TypeAlias = Value | Listed | Packed | Unranked | Map | ZipMap | Maybe | Form


def form_of(item: Item) -> Form:
    match item:
        case Value():
            return Form("tensor", item.dtype, item.rank)
        case Listed(dtype, items):
            return Form("sequence", dtype, max((x.rank for x in items), default=None))
        case Packed(values, shapes):
            assert isinstance(shapes.shape[1], int)
            return Form("sequence", values.dtype, shapes.shape[1])
        case Unranked(values):
            return Form("unranked", values.dtype, 1)
        case Map(_, values):
            return Form("map", values.dtype, 1)
        case ZipMap(scores, labels):
            return Form("zipmap", scores.dtype, scores.rank, labels=tuple(labels))
        case Maybe(_, value):
            return replace(form_of(value), optional=True)
    return item


def common_form(a: Form, b: Form) -> Form | None:
    """The form that holds both, or None if their ranks differ."""
    require((a.kind, a.dtype, a.labels) == (b.kind, b.dtype, b.labels), f"{a} meets {b}")
    ranks = {form.rank for form in (a, b) if form.rank is not None}
    if len(ranks) > 1 and a.kind != "sequence":
        return None
    return replace(a, rank=max(ranks, default=None), optional=a.optional or b.optional)


def shape_of(x: Value) -> Value:
    return ops.constant(x.shape, I64)


def flat(x: Value) -> Value:
    return ops.reshape(x, [x.count])


def pack(sequence: Listed | Packed, rank: int) -> Packed:
    if isinstance(sequence, Packed):
        return Packed(sequence.values, ops.pad_to(sequence.shapes, 1, rank, -1))
    items = sequence.items
    values = ops.concat([ops.full([0], 0, sequence.dtype), *map(flat, items)], 0)
    shapes = ops.constant(
        [size for x in items for size in (*x.shape, *[-1] * (rank - x.rank))], I64
    )
    return Packed(values, ops.reshape(shapes, [len(items), rank]))


def to_tensors(item: Item, form: Form) -> list[Value]:
    """The tensors that stand for an item, in a form that holds it."""
    rank = form.rank or 0
    if form.optional:
        maybe = as_maybe(item, rank)
        inner = to_tensors(maybe.value, replace(form, optional=False))
        return [ops.from_size(maybe.present, BOOL), *inner]
    match item:
        case Listed() | Packed():
            packed = pack(item, rank)
            return [packed.values, packed.shapes]
        case Unranked(first, second) | Map(first, second):
            return [first, second]
        case ZipMap(scores):
            return [scores]
    assert isinstance(item, Value)
    return [item]


def as_maybe(item: Item, rank: int = 0) -> Maybe:
    """Any item as an optional one. One that is absent gets a stand-in with this rank."""
    if isinstance(item, Form):
        empty = ops.full([0] * rank, 0, item.dtype)
        return Maybe(0, Listed(item.dtype) if item.kind == "sequence" else empty)
    return item if isinstance(item, Maybe) else Maybe(1, item)


def from_tensors(form: Form, tensors: Iterator[Value]) -> Item:
    """The inverse of `to_tensors`. It takes as many tensors as the form has."""
    if form.optional:
        (present,) = ops.to_sizes(next(tensors))
        value = from_tensors(replace(form, optional=False), tensors)
        return form if form.rank is None and form.kind == "tensor" else Maybe(present, value)
    first = next(tensors)
    match form.kind:
        case "sequence":
            packed = Packed(first, next(tensors))
            return Listed(form.dtype) if form.rank is None else packed
        case "unranked":
            return Unranked(first, next(tensors))
        case "map":
            return Map(first, next(tensors))
        case "zipmap":
            return ZipMap(first, form.labels)
    return first


def flatten(items: Sequence[Item], forms: Sequence[Form]) -> list[Value]:
    return [x for item, form in zip(items, forms, strict=True) for x in to_tensors(item, form)]


def unflatten(forms: Sequence[Form], tensors: Sequence[Value]) -> list[Item]:
    remaining = iter(tensors)
    return [from_tensors(form, remaining) for form in forms]

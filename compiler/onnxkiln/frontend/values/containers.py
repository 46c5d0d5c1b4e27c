"""The values of a graph that are not plain tensors, and the tensors that stand for them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from typing import TypeAlias

from onnxkiln_passes.ir import ops
from onnxkiln_passes.ir.dtypes import BOOL, DType
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Size, Symbol

from .sequences import Listed, Packed, compacted, located, pack
from .unranked import Outlines, Unranked, as_unranked, merged, simplest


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
    """An item's type. As an item, it is an optional value that is absent."""

    kind: str  # As a Port's.
    dtype: DType
    rank: int | None  # The highest. None while there is no tensor to have one.
    optional: bool = False
    labels: tuple[int | str, ...] = ()
    outlines: Outlines = ()
    in_order: bool = True  # As a packed sequence's.

    def __str__(self) -> str:
        return f"a {self.kind} of {self.dtype.name} with {self.rank} axes"


Item: TypeAlias = Value | Listed | Packed | Unranked | Map | ZipMap | Maybe | Form


def flat(x: Value) -> Value:
    return ops.reshape(x, [x.count])


def _outlined(kind: str, dtype: DType, outlines: Outlines) -> Form:
    return Form(kind, dtype, max(map(len, outlines), default=None), outlines=outlines)


def form_of(item: Item) -> Form:
    match item:
        case Value():
            return _outlined("tensor", item.dtype, (item.shape,))
        case Unranked():
            return _outlined("unranked", item.dtype, item.outlines)
        case Listed():
            return _outlined("sequence", item.dtype, item.outlines)
        case Packed():
            return replace(_outlined("sequence", item.dtype, item.outlines), in_order=item.in_order)
        case Map(_, values):
            return Form("map", values.dtype, 1)
        case ZipMap(scores, labels):
            return Form("zipmap", scores.dtype, scores.rank, labels=tuple(labels))
        case Maybe(_, value):
            return replace(form_of(value), optional=True)
    return item


def common_form(forms: Sequence[Form], hidden: Set[Symbol] = frozenset()) -> Form:
    """The form that holds them all, where the `hidden` symbols have no value."""
    first, ranks = forms[0], {form.rank for form in forms if form.rank is not None}
    kinds = {form.kind for form in forms}
    kind = "unranked" if "unranked" in kinds or (kinds == {"tensor"} and len(ranks) > 1) else None
    for form in forms:
        alike = form.kind in ("tensor", "unranked") if kind else form.kind == first.kind
        alike &= (form.dtype, form.labels) == (first.dtype, first.labels)
        require(alike and (form.kind != "zipmap" or len(ranks) == 1), f"{first} meets {form}")
    kind = kind or first.kind
    # The IR's branches and loops work out a plain tensor's sizes themselves.
    outlines = () if kind == "tensor" else [x for form in forms for x in form.outlines]
    return Form(
        kind,
        first.dtype,
        max(ranks, default=None),
        any(form.optional for form in forms),
        first.labels,
        merged(outlines, hidden),
        all(form.in_order for form in forms),
    )


def to_tensors(item: Item, form: Form, *, port: bool = False) -> list[Value]:
    """The tensors that stand for an item, in a form that holds it. A `port` has fewer."""
    rank = form.rank or 0
    if form.optional:
        maybe = as_maybe(item, rank)
        inner = to_tensors(maybe.value, replace(form, optional=False), port=port)
        return [ops.from_size(maybe.present, BOOL), *inner]
    match item:
        case Listed() | Packed():
            packed = pack(item, rank)
            if port:
                return [compacted(packed).values, packed.shapes]
            return [packed.values, packed.shapes, packed.places]
        case Value() | Unranked() if form.kind == "unranked":
            unranked = as_unranked(item)
            return [unranked.values, unranked.shape]
        case Map(keys, values):
            return [keys, values]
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


def from_tensors(form: Form, tensors: Iterator[Value], *, port: bool = False) -> Item:
    """The inverse of `to_tensors`. It takes as many tensors as the form has."""
    if form.optional:
        (present,) = ops.to_sizes(next(tensors))
        value = from_tensors(replace(form, optional=False), tensors, port=port)
        return form if form.rank is None and form.kind == "tensor" else Maybe(present, value)
    first = next(tensors)
    match form.kind:
        case "sequence" if port:
            return located(first, next(tensors), form.outlines)
        case "sequence":
            packed = Packed(first, next(tensors), next(tensors), form.outlines, form.in_order)
            return Listed(form.dtype) if form.rank is None else packed
        case "unranked":
            return simplest(Unranked(first, next(tensors), form.outlines))
        case "map":
            return Map(first, next(tensors))
        case "zipmap":
            return ZipMap(first, form.labels)
    return first


def flatten(items: Sequence[Item], forms: Sequence[Form], *, port: bool = False) -> list[Value]:
    pairs = zip(items, forms, strict=True)
    return [x for item, form in pairs for x in to_tensors(item, form, port=port)]


def unflatten(forms: Sequence[Form], tensors: Iterator[Value], *, port: bool = False) -> list[Item]:
    return [from_tensors(form, tensors, port=port) for form in forms]

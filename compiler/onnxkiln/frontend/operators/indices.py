"""Arithmetic on axes and positions that may be known only at run time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.builder import current
from onnxkiln_passes.ir.dtypes import I64
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.primitives import put
from onnxkiln_passes.ir.sizes import Shape, Size
from onnxkiln_passes.ir.term import free_symbols

from ..control import flow


def from_data(size: Size) -> bool:
    """Whether `size` may be any integer, as one read from a tensor may."""
    return any(symbol.signed for symbol in free_symbols(size))


def shortened(size: Size, *, signed: bool = False) -> Size:
    """One new symbol for an expression over data, which nothing could be proved about."""
    if not from_data(size):
        return size
    return _named(size) if signed else ops.name_size(size)


def checked_size(size: Size) -> Size:
    """`size`, as the length of an axis."""
    if from_data(size):
        return ops.name_size(size)
    control.check(sizes.less_equal(0, size), "a size would be {0}", size)
    return size


def size_of(x: Value) -> Size:
    """The one number in `x`, truncated, as the length of an axis."""
    return checked_size(single(ops.to_sizes(x.astype(I64))))


def wrapped(position: Size, length: Size) -> Size:
    """A position that counts from the end if it is negative."""
    return position + sizes.less(position, 0) * length


def checked_position(position: Size, length: Size, what: str, *, end: int = 0) -> Size:
    """The same, checked to be under `length + end`."""
    inside = sizes.all_of([sizes.less(-length - 1, position), sizes.less(position, length + end)])
    control.check(inside, what + " {0} is out of range for {1}", position, length)
    return shortened(wrapped(position, length))


def spread(axes: Shape, values: Sequence[Size], defaults: Sequence[Size]) -> Shape:
    """`defaults`, with `values` at `axes`."""
    require(len(axes) == len(values), f"there are {len(axes)} axes but {len(values)} values")
    require(len(axes) <= len(defaults), f"{len(axes)} axes are given for a rank of {len(defaults)}")
    result = list(defaults)
    for axis, value in zip(axes, values):
        axis = checked_position(axis, len(result), "axis")
        for k, before in enumerate(result):
            chosen = sizes.select(sizes.equal(axis, k), value, before)
            result[k] = chosen if isinstance(axis, int) else _named(chosen)
    return tuple(result)


def _named(size: Size) -> Size:
    if isinstance(size, int) or sizes.as_symbol(size):
        return size
    return current().once(
        (size, "signed"), lambda: control.bind_dim(ops.from_size(size), signed=True)
    )


def marks(axes: Shape, rank: int) -> Shape:
    """For each axis, 1 if it is among `axes` and otherwise 0."""
    return tuple(sizes.clamp(mark, 0, 1) for mark in spread(axes, [1] * len(axes), [0] * rank))


def pick(items: Sequence[Size], position: Size) -> Size:
    """`items[position]`, as the length of an axis."""
    if isinstance(position, int):
        return items[position]
    position = shortened(position)
    return ops.name_size(sizes.total(sizes.equal(position, k) * n for k, n in enumerate(items)))


def known(values: Shape) -> list[int] | None:
    numbers = [value for value in values if isinstance(value, int)]
    return numbers if len(numbers) == len(values) else None


def single(values: Shape) -> Size:
    require(len(values) == 1, f"expected one number, not {len(values)}")
    return values[0]


def on_axis(axis: Size, rank: int, build: Callable[[int], Value]) -> Value:
    """`build(axis)`, with a branch for each axis if it is given at run time."""
    position = checked_position(axis, rank, "axis")

    arms = {sizes.equal(position, k): lambda k=k: [build(k)] for k in range(rank)}
    (result,) = flow.choose(flow.Choice(arms))
    assert isinstance(result, Value)
    return result


def ramp(length: Size, axis: int = 0, rank: int = 1) -> Value:
    """0, 1, 2... along one of `rank` axes, to broadcast against the others."""
    return ops.iota(put((1,) * rank, axis, length), axis)


def along(vector: Value, axis: int, rank: int) -> Value:
    """A tensor's elements along one of `rank` axes, to broadcast against the others."""
    return ops.reshape(vector, put((1,) * rank, axis, vector.count))


def element(x: Value, position: Size, axis: int = 0) -> Value:
    """`x` at one position of an axis, without that axis."""
    return ops.squeeze(ops.narrow(x, axis, position, 1), [axis])


def flip(x: Value, axis: int) -> Value:
    length = x.shape[axis]
    return x if length == 1 else ops.narrow(x, axis, length - 1, length, -1)

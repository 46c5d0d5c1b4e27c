"""Ops as importers and rules call them: with NumPy's broadcasting, negative axes and numbers.

What cannot be proved about sizes becomes a check at run time. Half-precision operands are computed
on in float32, and their results rounded only where they must be stored.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from . import control, irregular, scalars, sizes
from . import primitives as p
from .builder import current
from .dtypes import BF16, BOOL, BY_NAME, F32, I16, I32, I64, DType
from .errors import require
from .evaluate import settle
from .graph import Node, Type, Value
from .op import TensorOp
from .partial_values import Element, elements_of
from .primitives import Axes, Pads, put
from .sizes import Poly, Shape, Size


def constant(data: Any, dtype: DType | None = None) -> Value:
    """From numbers, sizes or an array, which is not copied. bfloat16 arrays hold their bits."""
    array = np.asarray(data)
    dtype = dtype or (I64 if array.dtype == object else BY_NAME[array.dtype.name])
    if array.dtype == object:
        array = settle(array, dtype)
    elif dtype is BF16 and array.dtype != np.uint16:
        array = scalars.convert(array.astype(np.float32), F32, BF16)
    else:
        with np.errstate(all="ignore"):
            array = array.astype(dtype.storage, copy=False)
    return Value(Type(dtype, array.shape), data=array)


def from_size(size: Size, dtype: DType = I64) -> Value:
    return constant(size, I64).astype(dtype)


def to_sizes(x: Value) -> Shape:
    """The integers or bools in a small tensor. Those that come from data become new symbols."""
    require(isinstance(x.count, int), "the number of values must not depend on a run-time size")
    if x.count == 0:
        return ()

    def read(element: Element) -> Size:
        tensor, position = element
        scalar = narrow(reshape(tensor, [tensor.count]), 0, position, 1)
        return control.bind_dim(scalar, signed=tensor.dtype is not BOOL)

    return tuple(
        current().once(item, partial(read, item)) if isinstance(item, Element) else item
        for item in elements_of(x)
    )


def name_size(size: Size) -> Size:
    """A symbol for `size`, checked not to be negative. It keeps long expressions short."""
    if isinstance(size, int):
        return size
    return current().once(size, lambda: control.bind_dim(from_size(size), signed=False))


def widen(x: Value) -> Value:
    return x.astype(F32) if x.dtype.kind == "half" else x


def demote(x: Value, dtype: DType) -> Value:
    """A float32 result of arithmetic on half-precision values, as one of them."""
    if x.dtype is not F32 or dtype.kind != "half":
        return x
    (result,) = p.elementwise.append([x], {"fn": "demote", "to": dtype}, [Type(dtype, x.shape)])
    return result


def _undemoted(x: Value) -> Value | None:
    match x.producer:
        case Node(p.elementwise, [wide], {"fn": "demote"}):
            return wide
    return None


def widened(op: Callable[..., Value], *operands: Value, **attrs: Any) -> Value:
    """Any op, such as a composite, computed in float32 if its operands are half precision."""
    half = next((x.dtype for x in operands if x.dtype.kind == "half"), F32)
    return demote(op(*map(widen, operands), **attrs), half)


def _move(op: Callable[..., Value], *operands: Value, **attrs: Any) -> Value:
    if any(_undemoted(x) is not None for x in operands):
        return widened(op, *operands, **attrs)
    return op(*operands, **attrs)


def normalize_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def normalize_axes(axes: Iterable[int], rank: int) -> Axes:
    return tuple(sorted({normalize_axis(axis, rank) for axis in axes}))


def require_shape(x: Value, shape: Sequence[Size], what: str = "a size") -> Value:
    """`x` with exactly this shape, after checking each size that is not provably the same."""
    require(len(shape) == x.rank, f"expected {len(shape)} axes, not {x.type}")
    for found, wanted in zip(x.shape, shape):
        control.check(sizes.equal(found, wanted), what + " is {0} but must be {1}", found, wanted)
    return relabel(x, shape)


def relabel(x: Value, shape: Sequence[Size]) -> Value:
    return x if x.shape == tuple(shape) else _move(p.relabel, x, shape=tuple(shape))


def _broadcast_size(a: Size, b: Size) -> tuple[Size, bool]:
    """The common size, and whether either may have to be repeated at run time."""
    if a == b or 1 in (a, b):
        return (b if a == 1 else a), False
    known = a if isinstance(a, int) else b if isinstance(b, int) else None
    if sizes.equal(a, b) != 0 and current().assume_equal(a, b):
        return (min(a, b, key=lambda size: len(str(size))) if known is None else known), False
    agree = sizes.maximum(sizes.equal(a, b), sizes.maximum(sizes.equal(a, 1), sizes.equal(b, 1)))
    control.check(agree, "sizes {0} and {1} do not broadcast", a, b)
    return (name_size(sizes.select(sizes.equal(a, 1), b, a)) if known is None else known), True


def align(*operands: Value, skip: int = 0) -> list[Value]:
    """The operands, such that only literal ones broadcast. The last `skip` axes are left alone."""
    shapes = [list(x.shape) for x in operands]
    repeats = False
    for axis in range(-max(map(len, shapes)), -skip):
        reaching = [shape for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
        common: Size = 1
        for size in dict.fromkeys(shape[axis] for shape in reaching):
            common, dynamic = _broadcast_size(common, size)
            repeats |= dynamic
        for shape in reaching:
            shape[axis] = common
    if repeats:
        return [_repeat(x, tuple(shape)) for x, shape in zip(operands, shapes)]
    return [relabel(x, shape) for x, shape in zip(operands, shapes)]


def _repeat(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else _move(p.broadcast, x, shape=shape)


def expand(x: Value, shape: Sequence[Size]) -> Value:
    """`x` broadcast against `shape`: a size of one on either side gives way to the other."""
    result = [*[1] * (x.rank - len(shape)), *shape]
    own = list(x.shape)
    for axis in range(-x.rank, 0):
        result[axis], dynamic = _broadcast_size(own[axis], result[axis])
        if not dynamic and own[axis] != 1:
            own[axis] = result[axis]
    return _repeat(relabel(x, own), tuple(result))


def full(shape: Sequence[Size], value: float, dtype: DType) -> Value:
    return _repeat(constant(value, dtype), tuple(shape))


def iota(shape: Sequence[Size], axis: int = 0) -> Value:
    return p.iota(shape=tuple(shape), axis=normalize_axis(axis, len(shape)))


def apply(name: str, *operands: Value | float, to: DType | None = None) -> Value:
    """A function of `scalars.SCALARS`, or a conversion. Numbers take the other operands' type."""
    like = next(x for x in operands[name == "select" :] if isinstance(x, Value))
    if name in scalars.CONVERSIONS:
        if name == "cast" and (wide := _undemoted(like)) is not None and to and to.kind == "float":
            return wide.astype(to)
        return p.elementwise(like, fn=name, to=to)
    dtype = F32 if like.dtype.kind == "half" else like.dtype
    values = align(*(x if isinstance(x, Value) else constant(x, dtype) for x in operands))
    return widened(p.elementwise, *values, fn=name)


maximum, minimum, where = (partial(apply, name) for name in ("max", "min", "select"))
exp, log, sqrt, tanh, sigmoid = (
    partial(apply, n) for n in ("exp", "log", "sqrt", "tanh", "sigmoid")
)


def clamp(x: Value, low: Value | float, high: Value | float) -> Value:
    return minimum(maximum(x, low), high)


def equal(a: Value, b: Value | float) -> Value:
    if a.dtype.name == "string" and isinstance(b, Value):
        a, b = a.bitcast(I64), b.bitcast(I64)
    return apply("equal", a, b)


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    """Every size is given, and none is negative."""
    if x.shape == tuple(shape):
        return x
    count = sizes.product(shape)
    control.check(sizes.equal(x.count, count), "cannot reshape {0} elements to {1}", x.count, count)
    return _move(p.reshape, x, shape=tuple(shape))


def squeeze(x: Value, axes: Iterable[int]) -> Value:
    axes = normalize_axes(axes, x.rank)
    x = require_shape(x, [1 if a in axes else n for a, n in enumerate(x.shape)], "a squeezed size")
    return reshape(x, [n for a, n in enumerate(x.shape) if a not in axes])


def unsqueeze(x: Value, axes: Sequence[int]) -> Value:
    shape = list(x.shape)
    for axis in normalize_axes(axes, x.rank + len(axes)):
        shape.insert(axis, 1)
    return reshape(x, shape)


def transpose(x: Value, perm: Sequence[int]) -> Value:
    return x if list(perm) == list(range(x.rank)) else _move(p.transpose, x, perm=tuple(perm))


def move_axis(x: Value, source: int, destination: int) -> Value:
    perm = list(range(x.rank))
    perm.insert(normalize_axis(destination, x.rank), perm.pop(normalize_axis(source, x.rank)))
    return transpose(x, perm)


def swap_last(x: Value) -> Value:
    return move_axis(x, -1, -2)


def narrow(x: Value, axis: int, start: Size, count: Size, step: Size = 1) -> Value:
    """`count` elements along one axis. The caller ensures that they are in range."""
    axis = normalize_axis(axis, x.rank)
    if (start, count, step) == (0, x.shape[axis], 1):
        return x
    starts, steps = put((0,) * x.rank, axis, start), put((1,) * x.rank, axis, step)
    return _move(p.slice, x, starts=starts, steps=steps, shape=put(x.shape, axis, count))


def _shrinking(op: TensorOp, *operands: Value, **attrs: Any) -> Value:
    """An op whose sizes could come out negative. They are checked before it is allocated."""
    message = "the input is too small: a size would be {0}"
    for size in op.result_type(operands, attrs).shape:
        control.check(sizes.less_equal(0, size), message, size)
    return op(*operands, **attrs)


def pad(x: Value, pads: Sequence[tuple[Size, Size]], fill: Value | float = 0) -> Value:
    if all(pair == (0, 0) for pair in pads):
        return x
    fill = reshape(fill, ()) if isinstance(fill, Value) else constant(fill, x.dtype)
    return _move(partial(_shrinking, p.pad), x, fill, pads=tuple(pads))


def pad_axis(x: Value, axis: int, before: Size, after: Size, fill: Value | float = 0) -> Value:
    return pad(x, put([(0, 0)] * x.rank, normalize_axis(axis, x.rank), (before, after)), fill)


def pad_to(x: Value, axis: int, length: Size, fill: Value | float = 0) -> Value:
    """`x` with the end of one axis padded or cut, to this length."""
    return pad_axis(x, axis, 0, length - x.shape[axis], fill)


def concat(parts: Sequence[Value], axis: int) -> Value:
    axis = normalize_axis(axis, parts[0].rank)
    require(len({x.rank for x in parts}) == 1, "the parts differ in rank")
    shape = [
        min(column, key=lambda s: isinstance(s, Poly)) for column in zip(*(x.shape for x in parts))
    ]
    parts = [require_shape(x, put(shape, axis, x.shape[axis]), "a part's size") for x in parts]
    parts = [x for x in parts if x.shape[axis] != 0] or parts[:1]
    return parts[0] if len(parts) == 1 else _move(p.concat, *parts, axis=axis)


def gather(x: Value, *indices: Value, axis: int = 0) -> Value:
    return _move(p.gather, x, *align(*indices), axis=normalize_axis(axis, x.rank))


def _all_indices(x: Value, indices: Value, axis: int) -> list[Value]:
    require(indices.rank == x.rank, "the indices must have the rank of the data")
    ones, axis = (1,) * x.rank, normalize_axis(axis, x.rank)
    return [indices if a == axis else iota(put(ones, a, n), a) for a, n in enumerate(indices.shape)]


def take_along_axis(x: Value, indices: Value, axis: int) -> Value:
    return gather(x, *_all_indices(x, indices, axis))


def scatter(
    x: Value, updates: Value, *indices: Value, axis: int = 0, combine: str | None = None
) -> Value:
    axis, aligned = normalize_axis(axis, x.rank), align(*indices)
    picks = p.common_shape(*(i.shape for i in aligned))
    shape = (*x.shape[:axis], *picks, *x.shape[axis + len(indices) :])
    updates = require_shape(updates, shape, "a size of the updates")
    if combine is None and _undemoted(x) is None:  # Widening would copy all of `x`.
        return irregular.scatter(x, updates, *aligned, axis=axis, combine=None)
    return widened(irregular.scatter, x, updates, *aligned, axis=axis, combine=combine)


def put_along_axis(
    x: Value, updates: Value, indices: Value, axis: int, combine: str | None = None
) -> Value:
    return scatter(x, updates, *_all_indices(x, indices, axis), combine=combine)


def window(x: Value, axis: int, size: Size, stride: Size = 1, dilation: Size = 1) -> Value:
    axis = normalize_axis(axis, x.rank)
    return _move(
        partial(_shrinking, p.window), x, axis=axis, size=size, stride=stride, dilation=dilation
    )


def reduce(x: Value, combine: str, axes: Iterable[int]) -> Value:
    """The add, mul, max or min over `axes`, which stay at size one."""
    axes = tuple(axis for axis in normalize_axes(axes, x.rank) if x.shape[axis] != 1)
    return widened(p.reduce, x, combine=combine, axes=axes) if axes else x


def collapse(x: Value, combine: str, axes: Sequence[int]) -> Value:
    """As `reduce`, but the axes go."""
    return squeeze(reduce(x, combine, axes), axes)


def mean_divisor(x: Value, axes: Sequence[int]) -> Size:
    """At least one, so that the mean of nothing is zero."""
    return sizes.maximum(sizes.product(p.take(x.shape, normalize_axes(axes, x.rank))), 1)


def mean(x: Value, axes: Sequence[int]) -> Value:
    count = from_size(mean_divisor(x, axes), widen(x).dtype)
    return demote(reduce(widen(x), "add", axes) / count, x.dtype)


def cumulate(x: Value, combine: str, axis: int) -> Value:
    return widened(irregular.cumulate, x, combine=combine, axis=normalize_axis(axis, x.rank))


def sort(x: Value, count: Size | None = None, *, descending: bool = False) -> Value:
    """The positions of the first `count` elements in stable order, along the last axis."""
    count = x.shape[-1] if count is None else count
    fits = sizes.all_of([sizes.less(-1, count), sizes.less_equal(count, x.shape[-1])])
    control.check(fits, "cannot take {0} of {1} elements", count, x.shape[-1])
    return irregular.sort(widen(x), count=count, descending=descending)


def nonzero(x: Value) -> Value:
    """The positions at which a bool vector is true."""

    def count() -> Size:
        hits = reduce(x.astype(I64), "add", [0])
        return control.bind_dim(hits, signed=False) if hits.data is None else to_sizes(hits)[0]

    mask = x.producer.operands[0] if x.producer and x.producer.op is p.reshape else x
    return irregular.nonzero(x, count=current().once(mask, count))


def product_types(a: Value, b: Value) -> dict[str, DType]:
    """Halves are summed in float32, and int16, such as centered bytes, exactly in int32."""
    half = next((x.dtype for x in (a, b) if x.dtype.kind == "half"), None)
    return {"factors": half} if half else {"sums": I32} if a.dtype is I16 else {}


def matmul(a: Value, b: Value, **attrs: int) -> Value:
    """As NumPy's, vectors included."""
    require(a.rank and b.rank, "matmul does not take scalars")
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, [1]), **attrs), [-1])
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, [0]), b, **attrs), [-2])
    depth = b.shape[-2] if isinstance(b.shape[-2], int) else a.shape[-1]
    a = require_shape(a, put(a.shape, a.rank - 1, depth), "the inner size")
    b = require_shape(b, put(b.shape, b.rank - 2, depth), "the inner size")
    return widened(p.matmul, *align(a, b, skip=2), **product_types(a, b), **attrs)


def conv(
    x: Value, w: Value, *, strides: Axes, dilations: Axes, pads: Pads, groups: int = 1
) -> Value:
    """Channels last, as `primitives.conv`."""
    x = require_shape(x, (*x.shape[:-1], w.shape[-2] * groups), "the number of channels")
    convolve = partial(_shrinking, p.conv)
    return widened(
        convolve,
        x,
        w,
        strides=strides,
        dilations=dilations,
        pads=pads,
        groups=groups,
        **product_types(x, w),
    )

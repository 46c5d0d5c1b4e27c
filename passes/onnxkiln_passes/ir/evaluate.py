"""Reads a formula with NumPy index grids, to fold constants and to interpret programs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from . import scalars, sizes
from .dtypes import Array, DType
from .errors import INDEX_OUT_OF_RANGE, IRError
from .expr import Apply, Buffer, Const, Formula, Index, Load, Lookup, Reduce, When, grid, within
from .scalars import NotConstantError
from .sizes import Counter, Extreme, Poly, Quotient, Shape, Size
from .term import Term, substitute, walk

# Longer results are computed in slabs, which bounds the memory that temporaries take.
_SLAB = 1 << 22


def evaluate(formula: Formula, arrays: Mapping[Buffer, Array]) -> Array:
    """The whole tensor. It is a view where it only moves the elements of one array."""
    shape = static(formula.shape)
    if 0 in shape:
        return np.empty(shape, formula.dtype.storage)
    index = grid(shape)
    element = formula.element(index)
    if isinstance(element, Load):
        view = _view(element, arrays[element.buffer], index, shape)
        if view is not None:
            return view
    if math.prod(shape) <= _SLAB:
        return settle(_Grid(arrays, element, index).over(element, shape), formula.dtype)
    result = np.empty(shape, formula.dtype.storage)
    axis = shape.index(max(shape))
    step = max(1, _SLAB * shape[axis] // result.size)
    for start in range(0, shape[axis], step):
        slab = result[(slice(None),) * axis + (slice(start, start + step),)]
        index = grid(slab.shape)
        element = formula.element(tuple(i + start * (a == axis) for a, i in enumerate(index)))
        slab[...] = _Grid(arrays, element, index).over(element, slab.shape)
    return result


def static(shape: Sequence[Size]) -> tuple[int, ...]:
    if not all(isinstance(size, int) for size in shape):
        raise NotConstantError
    return tuple(size for size in shape if isinstance(size, int))


def settle(array: Array, dtype: DType) -> Array:
    """An array of sizes as plain numbers, once none of them is symbolic."""
    if array.dtype == object and not any(isinstance(item, Poly) for item in array.flat):
        return array.astype(np.int64).astype(dtype.storage)
    return array


def _view(load: Load, array: Array, index: Shape, shape: tuple[int, ...]) -> Array | None:
    """The load as strides over `array` (or over a packed copy), if its address is linear."""
    counters = [sizes.as_symbol(i) for i in index]
    if array.dtype == object or not load.free.issubset(counters):
        return None
    for packed in (False, True):
        address = sizes.total(i * step for i, step in zip(load.index, array.strides))
        if packed:
            address = load.address * array.itemsize
        steps = [sizes.stride_of(address, c) if c else 0 for c in counters]
        linear = all(isinstance(step, int) for step in steps)
        if linear and not any(isinstance(term, Lookup) for term in walk(load.index)):
            first = substitute(load.index, dict.fromkeys(filter(None, counters), 0))
            source = np.ascontiguousarray(array).reshape(array.shape) if packed else array
            corner = np.asarray(source[tuple(slice(i, i + 1) for i in first)])
            return as_strided(corner, shape, [step for step in steps if isinstance(step, int)])
    return None


class _Grid:
    """Gives each counter an axis, so that a term's array spans only the counters that it reads."""

    def __init__(self, arrays: Mapping[Buffer, Array], root: Term, index: Shape) -> None:
        self.arrays = arrays
        self.outer = [sizes.as_symbol(i) for i in index]
        counters = dict.fromkeys(t for t in walk((index, root)) if isinstance(t, Counter))
        self.axes = {counter: axis for axis, counter in enumerate(counters)}
        self.ones = (1,) * len(self.axes)
        self.done: dict[Term, Array] = {}
        self.live: Array = np.array(True)  # Elements that no guard has ruled out.

    def over(self, root: Term, shape: tuple[int, ...]) -> Array:
        array = self(root)
        spans = [array.shape[self.axes[c]] if isinstance(c, Counter) else 1 for c in self.outer]
        return np.broadcast_to(array.reshape(spans), shape)

    def __call__(self, term: Term | int) -> Array:
        if isinstance(term, int):
            return np.full(self.ones, term, np.int64)
        if term not in self.done:
            array = np.asarray(self._compute(term))
            self.done[term] = array if array.ndim else array.reshape(self.ones)
        return self.done[term]

    def _compute(self, term: Term) -> Any:
        match term:
            case Counter(_, extent):
                spans = [-1 if counter is term else 1 for counter in self.axes]
                return np.arange(*static([extent])).reshape(spans)
            case Poly(terms):
                return sum(math.prod(map(self, monomial), start=k) for monomial, k in terms)
            case Quotient(a, b):
                return self(a) // self(b)
            case Extreme(is_max, a, b):
                return (np.maximum if is_max else np.minimum)(self(a), self(b))
            case Lookup(position, extent):
                return wrap(np.where(self.live, self(position), 0), static([extent])[0], self.live)
            case Const():
                return term.array
            case Index(size) if not any(isinstance(s, Counter) for s in size.free):
                return np.array(size, object)
            case Index(size):
                return self(size)
            case Load(buffer, index):
                array = self.arrays[buffer]
                if array.size and (view := self._strided(term, array)) is not None:
                    return view
                places = [self(i) for i in index]  # This checks gathered indices.
                if not array.size:
                    return np.zeros((), array.dtype)
                return (
                    array[tuple(np.clip(i, 0, n - 1) for i, n in zip(places, array.shape))]
                    if index
                    else array
                )
            case Apply(name, dtype, operands):
                values = [self(operand) for operand in operands]
                if name in ("div", "rem") and dtype.is_integer and values[1].dtype != object:
                    values[1] = np.where(self.live, values[1], 1)
                return scalars.compute(name, values, operands[-1].dtype, dtype)
            case When(margins, inside, outside):
                chosen = reduce(np.logical_and, [self(margin) >= 0 for margin in margins])
                sides = [self._under(chosen, inside), self._under(~chosen, outside)]
                return scalars.compute("select", [chosen, *sides], term.dtype, term.dtype)
            case Reduce():
                return self._reduce(term)
        raise NotConstantError

    def _strided(self, load: Load, array: Array) -> Array | None:
        """The load as a view, which is far quicker than indexing, if it is linear and in range."""
        if not all(sizes.at_most(0, m) for m in within(load.index, array.shape)):
            return None
        index = tuple(c.size if c in load.free else 0 for c in self.axes)
        shape = static([c.extent if c in load.free else 1 for c in self.axes])
        return None if 0 in shape else _view(load, array, index, shape)

    def _under(self, mask: Array, term: Term) -> Array:
        saved = self.live, self.done
        self.live, self.done = self.live & mask, dict(self.done)
        array = self(term)
        self.live, self.done = saved
        return array

    def _reduce(self, term: Reduce) -> Any:
        axes = {self.axes[c]: n for c, n in zip(term.counters, static(term.extents))}
        start = scalars.number(scalars.identity(term.combine, term.dtype), term.dtype)
        if 0 in axes.values():
            return start

        def spread(array: Array) -> Array:
            return np.broadcast_to(array, [axes.get(a, n) for a, n in enumerate(array.shape)])

        match term:
            case Reduce("add", _, Apply("mul", _, (a, b))) if term.dtype.is_float or (
                object not in (self(a).dtype, self(b).dtype)
            ):
                return _sum_of_products(spread(self(a)), spread(self(b)), set(axes))
        array, scalar = spread(self(term.body)), scalars.SCALARS[term.combine]
        combine: Any = scalar.numpy
        if array.dtype == object:
            combine = np.frompyfunc(scalar.symbolic, 2, 1)  # type: ignore[arg-type]
        with np.errstate(all="ignore"):
            for axis in axes:
                array = combine.reduce(array, axis, array.dtype, keepdims=True)
        return array


def _sum_of_products(a: Array, b: Array, axes: set[int]) -> Array:
    shape = [1 if k in axes else n for k, n in enumerate(np.broadcast_shapes(a.shape, b.shape))]
    # Without their axes of size one, einsum can hand the operands to a matrix product.
    left, right, kept = ([k for k, n in enumerate(s) if n != 1] for s in (a.shape, b.shape, shape))
    with np.errstate(all="ignore"):
        sums = np.einsum(a.squeeze(), left, b.squeeze(), right, kept, optimize=True)
    return np.asarray(sums).reshape(shape)


def wrap(positions: Array, extent: int, live: Array | bool = True) -> Array:
    """Indices that may count from the end, checked and made non-negative."""
    if positions.dtype == object:
        raise NotConstantError
    positions = positions.astype(np.int64)
    if np.any(bad := live & ((positions < -extent) | (positions >= extent))):
        first = np.broadcast_to(positions, bad.shape)[bad][0]
        raise IRError(INDEX_OUT_OF_RANGE.format(first, extent))
    return np.where(positions < 0, positions + extent, positions)

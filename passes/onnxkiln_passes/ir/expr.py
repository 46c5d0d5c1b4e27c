"""Scalar formulas: the element of a tensor at an index, as data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from . import scalars, sizes
from .dtypes import I64, Array, DType
from .sizes import Atom, Counter, Poly, Shape, Size
from .term import Term, free_symbols, substitute


class Expr(Term, scalars.Arithmetic):
    def apply(self, name: str, *operands: Any, to: DType | None = None) -> Any:
        return apply(name, *operands, to=to)


class Const(Expr):
    __match_args__ = ("dtype", "bits")
    bits: bytes  # Not a number, because 0.0 equals -0.0 and NaN equals nothing.

    @property
    def array(self) -> Array:
        return np.frombuffer(self.bits, self.dtype.storage).reshape(())


class Index(Expr):
    """A size or index as a number."""

    __match_args__ = ("size",)
    size: Poly
    dtype = I64

    def rebuild(self, *parts: Any) -> Expr:
        return const(parts[0], I64)


@dataclass(frozen=True)
class Buffer:
    """A row-major tensor in memory. `mutable` ones change while a kernel runs."""

    name: str
    dtype: DType
    shape: Shape
    mutable: bool = False

    def __getitem__(self, index: Size | Sequence[Size]) -> Load:
        return Load(self, (index,) if isinstance(index, int | Poly) else tuple(index))


class Load(Expr):
    __match_args__ = ("buffer", "index")
    buffer: Buffer
    index: Shape

    def derive(self) -> None:
        self.dtype = self.buffer.dtype

    @property
    def address(self) -> Size:
        return sizes.ravel(self.index, self.buffer.shape)


class Apply(Expr):
    __match_args__ = ("name", "dtype", "operands")
    name: str
    operands: tuple[Expr, ...]

    def rebuild(self, *parts: Any) -> Expr:
        return apply(parts[0], *parts[2], to=parts[1])


class When(Expr):
    """`inside` if no margin is negative, else `outside`. Only the chosen one is read."""

    __match_args__ = ("margins", "inside", "outside")
    margins: tuple[Poly, ...]
    inside: Expr
    outside: Expr

    def derive(self) -> None:
        self.dtype = self.inside.dtype

    def rebuild(self, *parts: Any) -> Expr:
        return when(*parts)


class Reduce(Expr):
    """`body` combined over every value of `counters`."""

    __match_args__ = ("combine", "counters", "body")
    combine: str
    counters: tuple[Counter, ...]
    body: Expr

    def derive(self) -> None:
        self.dtype, self.bound = self.body.dtype, frozenset(self.counters)
        self.free = self.body.free.difference(self.counters) | free_symbols(self.extents)

    @property
    def extents(self) -> Shape:
        return tuple(counter.extent for counter in self.counters)

    def at(self, index: Sequence[Size]) -> Expr:
        element: Expr = substitute(self.body, dict(zip(self.counters, index, strict=True)))
        return element


class Lookup(Atom):
    """An index read from data. A negative one counts from the end; out of range is an error."""

    __match_args__ = ("position", "extent", "site")
    position: Expr
    extent: Size
    site: int | None  # Which of its kernel's indexing nodes that error blames.

    def derive(self) -> None:
        self.low, self.high = 0, max(0, sizes.interval(self.extent)[1] - 1)

    def bounds(self, upper: bool) -> Sequence[Size]:
        return (self.extent - 1,) if upper else ()

    def rebuild(self, *parts: Any) -> Size:
        return lookup(*parts)


Element: TypeAlias = Callable[[Shape], Expr]


@dataclass(frozen=True)
class Formula:
    """A tensor, as its shape and its element at each index."""

    dtype: DType
    shape: Shape
    element: Element

    @staticmethod
    def of(buffer: Buffer) -> Formula:
        return Formula(buffer.dtype, buffer.shape, buffer.__getitem__)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __getitem__(self, index: Sequence[Size]) -> Expr:
        """The element at an index into a shape that this one broadcasts to."""
        own = index[len(index) - self.rank :]
        return self.element(tuple(0 if size == 1 else i for i, size in zip(own, self.shape)))


def grid(shape: Sequence[Size], prefix: str = "i") -> Shape:
    """An index that ranges over `shape`."""
    return tuple(sizes.counter(f"{prefix}{axis}", size) for axis, size in enumerate(shape))


def const(value: float | Poly, dtype: DType) -> Expr:
    if isinstance(value, Poly):
        return Index(value).astype(dtype)
    return Const(dtype, scalars.number(value, dtype).tobytes())


def apply(name: str, *operands: Expr | float, to: DType | None = None) -> Expr:
    typed = [x for x in operands[name == "select" :] if isinstance(x, Expr)]
    values = tuple(x if isinstance(x, Expr) else const(x, typed[0].dtype) for x in operands)
    dtype = scalars.result_type(name, [x.dtype for x in values], to)
    known = [x.array for x in values if isinstance(x, Const)]
    if len(known) == len(values) and not (name in ("div", "rem") and known[1] == 0):
        return Const(dtype, scalars.compute(name, known, values[-1].dtype, dtype).tobytes())
    if name == "select" and isinstance(values[0], Const):
        return values[1] if known[0] else values[2]
    return Apply("cast" if name == "demote" else name, dtype, values)


def when(margins: Iterable[Size], inside: Expr, outside: Expr) -> Expr:
    open_margins = tuple(m for m in dict.fromkeys(margins) if not sizes.at_most(0, m))
    if any(sizes.at_most(margin, -1) for margin in open_margins):
        return outside
    return When(open_margins, inside, outside) if open_margins and inside is not outside else inside


def at_least(size: Size, least: Size) -> Shape:
    """The margins that hold when `size >= least`."""
    return (size - least,)


def within(index: Sequence[Size], shape: Sequence[Size]) -> Shape:
    """The margins that hold when `index` is in range."""
    return tuple(m for i, size in zip(index, shape, strict=True) for m in (i, size - 1 - i))


def lookup(position: Expr, extent: Size, site: int | None = None) -> Size:
    if isinstance(position, Index | Const):
        size = position.size if isinstance(position, Index) else int(position.array)
        for index in (size, size + extent):
            if all(sizes.at_most(0, margin) for margin in within([index], [extent])):
                return index
    return Lookup(position, extent, site).size


def reduce(combine: str, extents: Sequence[Size], around: Shape, body: Element) -> Expr:
    """Combine `body` over a grid, for the element at index `around`."""
    # Named after the depth of nesting, so that equal reductions are one term and none captures.
    outer = [s.name for s in free_symbols(around) if isinstance(s, Counter)]
    depth = max((name.count("'") for name in outer), default=0) + 1
    index = grid(extents, "r" + "'" * depth)
    counters = tuple(filter(None, map(sizes.as_symbol, index)))
    return Reduce(combine, counters, body(index)) if counters else body(index)

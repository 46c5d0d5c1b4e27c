"""How large the values that are left out could have been.

A masked key has no effect only while its score stays far below the mask's size, and its value is
finite. That cannot be seen in a run that leaves the key out, so it is proved from the weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from ..analysis.constants import MOVEMENT, computed, is_known
from ..ir import composites as c
from ..ir import primitives as p
from ..ir import scalars, sizes
from ..ir.dtypes import BF16, F32, Array, DType
from ..ir.expr import Apply, Buffer, Const, Expr, Formula, Index, Load, Reduce, When, grid
from ..ir.graph import Node, Value
from ..ir.op import FormulaOp, buffers, is_literal
from ..patterns import made_by

LARGEST = 1e30  # Well below an overflow, whatever the rounding.
_DEEPEST = 24


class Range(NamedTuple):
    """Both ends are infinite if the value could be NaN."""

    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


_ANY = Range(-math.inf, math.inf)


def _around(*numbers: float) -> Range:
    return _ANY if any(map(math.isnan, numbers)) else Range(min(numbers), max(numbers))


def _in_type(found: Range, dtype: DType) -> Range:
    """Integers wrap, and floats overflow."""
    if not dtype.is_float:
        low, high = dtype.limits
        return found if low <= found.low and found.high <= high else Range(low, high)
    most = float(np.finfo(np.float16 if dtype.name == "float16" else np.float32).max)
    low, high = found
    return Range(-math.inf if low < -most else low, math.inf if high > most else high)


_FIXED = {
    **dict.fromkeys(("sin", "cos", "tanh", "erf"), Range(-1, 1)),
    **dict.fromkeys(("sigmoid", "normal_cdf"), Range(0, 1)),
}
# Their extremes lie where each operand is at one of its ends.
_MONOTONIC = {
    *("add", "sub", "mul", "div", "neg", "max", "min", "floor", "ceil", "round"),
    *("sqrt", "exp", "expm1", "log", "log1p"),
}


def _applied(term: Apply, operands: list[Range]) -> Range:
    name, (first, *_) = term.name, operands
    if name == "select":
        return _around(*operands[1], *operands[2])
    if name == "cast" and term.dtype.is_float:
        return first
    if name == "cast":
        return _around(*np.trunc(first)) if term.dtype.is_integer else _ANY
    if name == "center":
        return Range(-255, 255)
    if _ANY in operands or (name == "div" and operands[1].low <= 0 <= operands[1].high):
        return _ANY
    if name in _FIXED:
        return _FIXED[name] if math.isfinite(first.magnitude) else _ANY
    if name == "abs":
        return Range(0, first.magnitude)
    if name not in _MONOTONIC or (name == "div" and not term.dtype.is_float):
        return _ANY
    if name == "mul" and not all(math.isfinite(x.magnitude) for x in operands):
        return _ANY
    with np.errstate(all="ignore"):
        ends = scalars.SCALARS[name].numpy(*np.meshgrid(*np.array(operands, float)))
    found = _around(*map(float, ends.flat))
    squares = name == "mul" and term.operands[0] is term.operands[1]
    return Range(0, found.high) if squares else found


def _of_formula(element: Expr, loaded: Mapping[Buffer, Range]) -> Range:
    @cache
    def of(term: Expr) -> Range:
        found = _ANY
        match term:
            case Const():
                found = _of_array(term.array, term.dtype)
            case Index():
                found = Range(*sizes.interval(term.size))
            case Load():
                found = loaded[term.buffer]
            case When():
                found = _around(*of(term.inside), *of(term.outside))
            case Apply():
                found = _applied(term, list(map(of, term.operands)))
            case Reduce(combine="add"):
                counts = sizes.interval(sizes.product(term.extents))
                found = _around(*(end * count for end in of(term.body) for count in counts))
            case Reduce(combine="max" | "min"):
                found = of(term.body)
        return _in_type(found, term.dtype)

    return of(element)


def _of_array(data: Array, dtype: DType) -> Range:
    if dtype.kind == "opaque":
        return _ANY
    if data.dtype == object:
        return _around(*(end for size in data.flat for end in sizes.interval(size)))
    if dtype.kind == "half":  # NumPy compares halves slowly.
        data = scalars.convert(data, dtype, F32) if dtype is BF16 else data.astype(np.float32)
    return _around(float(data.min()), float(data.max())) if data.size else Range(0, 0)


class Weights:
    """What has been read from the constants, which is the slow part."""

    def __init__(self) -> None:
        self.range = cache(self._range)
        self.stretch = cache(self._stretch)

    @staticmethod
    def _range(x: Value) -> Range:
        assert x.data is not None
        one = is_literal(x) and not x.held_sizes
        return _of_array(x.data.flat[:1] if one else x.data, x.dtype)

    @staticmethod
    def _stretch(product: Node, width: int) -> tuple[Value, Array, Array]:
        """`product` as an affine map of some rows. For each `width` of its columns, the most that
        it lengthens a row, and the length of what it adds.
        """
        rows, w = product.operands
        matrix = computed(w).astype(np.float32)
        added = np.zeros(matrix.shape[1], np.float32)
        while (step := made_by(rows, "add", "mul")) and step.operands[0].type == rows.type:
            amount = step.operands[1]
            if amount.rank > 1 or not is_known(amount):
                break
            amounts = np.broadcast_to(computed(amount), matrix.shape[:1])
            if step.attrs["fn"] == "add":
                added += amounts @ matrix
            else:
                matrix *= amounts[:, None]
            rows = step.operands[0]
        parts = matrix.T.reshape(-1, width, len(matrix))
        gains = np.sqrt(np.linalg.eigvalsh(parts @ parts.swapaxes(1, 2))[:, -1].clip(0))
        return rows, gains, np.linalg.norm(added.reshape(-1, width), axis=1)


class Bounds:
    """For inputs within `given`, whose rows are no longer than its ends if they are floats.

    A run must check that for the inputs in `assumed`. `closely` takes more time.
    """

    def __init__(
        self, weights: Weights, inputs: Collection[Value], given: Range, closely: bool = False
    ) -> None:
        self.weights, self.inputs, self.given, self.closely = weights, inputs, given, closely
        self.assumed: dict[Value, None] = {}
        self._ranges: dict[Value, Range] = {}
        self._lengths: dict[Hashable, float] = {}

    def range(self, x: Value) -> Range:
        pending = [x]
        while pending:
            if (value := pending[-1]) in self._ranges:
                pending.pop()
            elif missing := [y for y in _needed(value) if y not in self._ranges]:
                pending += missing
            else:
                self._ranges[value] = _in_type(self._find(value), value.dtype)
        return self._ranges[x]

    def largest(self, x: Value) -> float:
        magnitude = self.range(x).magnitude
        return magnitude if magnitude < LARGEST else math.inf

    def _find(self, x: Value) -> Range:
        if x.data is not None:
            return self.weights.range(x)
        if x in self.inputs and x.dtype.kind not in ("bool", "opaque"):
            self.assumed[x] = None
            return self.given
        node = x.producer
        if not node or not isinstance(node.op, FormulaOp) or not _needed(x):
            return _ANY if not node or node.op is not p.iota else Range(0, sizes.LARGEST)
        first = self._ranges[node.operands[0]]
        if node.op in (*MOVEMENT, p.gather):
            return first
        if node.op in (c.layer_norm, c.rms_norm):
            count = sizes.interval(sizes.product(p.take(x.shape, node.attrs["axes"])))[1]
            safe = first.magnitude < LARGEST and node.attrs["epsilon"] > 1e-30
            return Range(-math.sqrt(count), math.sqrt(count)) if safe else _ANY
        if node.op is c.softmax:
            return Range(0, 1) if first.magnitude < LARGEST else _ANY
        if node.op is c.attention:  # A run checks that the masks give no NaN.
            q, k, v = map(self.largest, node.operands[:3])
            scores = q * k * sizes.interval(node.operands[0].shape[-1])[1]
            return Range(-v, v) if scores * max(1, abs(node.attrs["scale"])) < LARGEST else _ANY
        if node.attrs.get("fn") == "demote":
            return first
        names = buffers(node.operands)
        formula = node.op.formula(list(map(Formula.of, names)), node.attrs)
        ranges = {name: self._ranges[y] for name, y in zip(names, node.operands)}
        return _of_formula(formula.element(grid(x.shape)), ranges)

    def score(self, attention: Node) -> float:
        """The most that a query and a key can add to a score, or take from it."""
        q, k = attention.operands[:2]
        if self.largest(attention.result) == math.inf or not isinstance(width := q.shape[-1], int):
            return math.inf
        most = self._length(q, width) * self._length(k, width) * abs(attention.attrs["scale"])
        return float(min(most, abs(attention.attrs["softcap"]) or most))

    def _length(self, x: Value, width: int, part: slice = slice(None), depth: int = 0) -> float:
        """The most Euclidean length of each `width` elements along the last axis, in `part`."""
        loose, size = math.sqrt(width) * self.largest(x), x.shape[-1] if x.rank else 1
        splits = isinstance(size, int) and size > 1 and width > 0 and size % width == 0
        if not (self.closely and splits and x.dtype.is_float) or depth > _DEEPEST:
            return loose
        if x in self.assumed:
            return min(loose, self.given.magnitude)
        if x.data is not None and x.dtype.kind == "float":
            runs = x.data[..., part].reshape(-1, width)
            return math.sqrt(np.einsum("ij,ij->i", runs, runs).max(initial=0))

        def length(y: Value, width: int = width, part: slice = part) -> float:
            return self._length(y, width, part, depth + 1)

        if (key := (x, width, part.start, part.stop)) not in self._lengths:
            self._lengths[key] = min(loose, self._from_operands(x, width, part, length))
        return self._lengths[key]

    def _from_operands(
        self, x: Value, width: int, part: slice, length: Callable[..., float]
    ) -> float:
        node, last = x.producer, x.rank - 1
        if not node or not node.operands:
            return math.inf
        source = node.operands[0]
        whole = source.shape[-1] if source.rank else 1
        if not isinstance(whole, int):
            return math.inf
        match node:
            case Node(p.relabel | p.broadcast) | Node(_, _, {"fn": "neg" | "cast" | "demote"}):
                return length(source)
            case Node(p.transpose, _, {"perm": perm}) if perm[-1] == last:
                return length(source)
            case Node(p.gather, [_, *indices], {"axis": axis}) if axis + len(indices) < source.rank:
                return length(source)
            case Node(p.reshape):
                return length(source, width, part if whole == x.shape[-1] else slice(None))
            case Node(p.slice, _, {"starts": [*_, int(start)], "steps": [*_, 1]}) if (
                start % width == whole % width == 0
            ):
                return length(source, width, slice(start, start + x.shape[-1]))
            case Node(p.slice):
                return length(source, whole, slice(None))
            case Node(p.concat, parts, {"axis": axis}) if axis == last and width == x.shape[-1]:
                return math.hypot(*(length(y, y.shape[-1], slice(None)) for y in parts))
            case Node(_, [a, b], {"fn": "add" | "sub"}):
                return length(a) + length(b)
            case Node(_, [a, b], {"fn": "mul"}):
                return min(length(a) * self.largest(b), self.largest(a) * length(b))
            case Node(c.layer_norm | c.rms_norm, _, {"axes": axes}) if axes == (last,):
                return math.sqrt(whole)
            case Node(p.matmul, [_, w]) if w.rank == 2 and w.dtype is F32 and is_known(w):
                rows, gains, added = self.weights.stretch(node, width)
                lengths = gains * length(rows, whole, slice(None)) + added
                return float(np.repeat(lengths, width)[part].max(initial=0))
        return math.inf


def _needed(x: Value) -> tuple[Value, ...]:
    """The values whose ranges decide that of `x`. An index decides nothing."""
    node = x.producer
    if not node or not isinstance(node.op, FormulaOp) or x.dtype.kind == "bool":
        return ()
    return node.operands[: {p.gather: 1, c.attention: 3}.get(node.op)]

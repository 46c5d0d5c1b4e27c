"""The right operand of a product, laid out so that a tile reads it front to back."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.dtypes import I8, I16, I32, U8, Array
from onnxkiln_passes.ir.expr import (
    Apply,
    Buffer,
    Expr,
    Formula,
    Load,
    Lookup,
    When,
    apply,
    const,
    grid,
    when,
)
from onnxkiln_passes.ir.graph import Node, Value
from onnxkiln_passes.ir.sizes import Counter, Shape, Size
from onnxkiln_passes.ir.term import replace, substitute, walk

from ..byte_sums import excess, fitting
from ..emitter import Emitter
from ..lanes import cost, guess, loads_in
from ..plan import Plan, byte_size
from ..raw import raw
from .integers import Bytes, span
from .loops import fill
from .tile import Operands, Step, Tile


@dataclass(frozen=True)
class Layout:
    """The operand is `[*batch, *depth, groups * columns]`."""

    batch: Shape
    depth: Shape
    groups: int
    columns: Size


@dataclass(frozen=True)
class Panels:
    """Panels are numbered by batch, then group, then first column."""

    element: Callable[[Size, Shape, Size], Expr]  # By panel, step and column within the panel.
    stream: Buffer  # The largest buffer behind it, whose first axis counts panels.
    costly: bool = False  # Worth decoding once for many rows.
    # Completes a tile's operands for a panel.
    complete: Callable[[Emitter, Size, Operands], Operands] = lambda _, __, operands: operands


def panels(plan: Plan, node: Node, layout: Layout, tile: Tile, bytes_: Bytes | None) -> Panels:
    source, formula = node.operands[1], plan.kernel.operands(node)[1]
    depth = tile.in_steps(layout.depth)
    count = (
        sizes.product(layout.batch) * layout.groups * sizes.ceil_divide(layout.columns, tile.width)
    )
    shape = (count, sizes.product(depth), tile.width)
    narrow = False
    if plan.kernel.is_constant(source):
        plan.replaced.add((node, 1))
        if tile.run == 1 and (decoded := _decoded(plan, formula, layout, tile)):
            return decoded
        view = (
            sizes.product(layout.batch),
            sizes.product(layout.depth[:-1]),
            layout.depth[-1],
            layout.groups,
            layout.columns,
        )
        if bytes_:
            return _of_bytes(plan, source, shape, depth, bytes_, (view, tile.width, tile.group))
        if tile.run == 2:
            low, high = span(formula.element(grid(formula.shape)))
            narrow = low >= -128 and high <= 127
        options = (view, tile.width, tile.run, (I8 if narrow else formula.dtype).storage.str)
        buffer = plan.pack(source, I16 if narrow else tile.dtype, shape, arrange_panels, *options)
    else:
        buffer = _copied(plan, formula, layout, tile, shape)

    def element(panel: Size, k: Shape, column: Size) -> Expr:
        load = buffer[panel, sizes.ravel(k, depth), column]
        return raw("widen_pair", load, dtype=I32) if narrow else load

    return Panels(element, buffer)


def arrange_panels(array: Array, view: tuple[int, ...], width: int, run: int, dtype: str) -> Array:
    """`[batch, taps, depth, groups, columns]` as panels, a column's steps in runs of `run`."""
    batch, taps, depth, groups, columns = view
    array = array.reshape(view)
    if depth % run or columns % width:
        array = np.pad(array, [(0, 0), (0, 0), (0, -depth % run), (0, 0), (0, -columns % width)])
    split = array.reshape(batch, taps, -(-depth // run), run, groups, -(-columns // width), width)
    return np.ascontiguousarray(split.transpose(0, 4, 5, 1, 2, 6, 3), dtype)


def _of_bytes(
    plan: Plan, source: Value, shape: Shape, depth: Shape, bytes_: Bytes, options: tuple[Any, ...]
) -> Panels:
    """`rest` holds each column's sum, where each panel's further steps start, and those steps."""
    count, _, width = shape
    main = plan.pack(source, I32, shape, arrange_bytes, *options)
    rest = plan.pack(source, I32, None, arrange_excess, *options)

    def complete(e: Emitter, panel: Size, operands: Operands) -> Operands:
        first, end = (e.read_index(rest[count * width + panel + k]) for k in (0, 1))

        def further() -> Iterator[Step]:
            with e.loop(end - first) as n:
                at = count * (width + 1) + 1 + (first + n) * (width + 1)
                k = sizes.unravel(e.read_index(rest[at], sizes.product(depth)), depth)
                yield k, lambda column: rest[at + 1 + column]

        def start(column: Size) -> Expr:
            return rest[panel * width + column] * -bytes_.offset.astype(I32)

        return dataclasses.replace(operands, start=start, further=further)

    return Panels(
        lambda panel, k, column: main[panel, sizes.ravel(k, depth), column], main, complete=complete
    )


def _byte_steps(array: Array, view: tuple[int, ...], width: int) -> Array:
    """`[panels, steps, 4 * width]`."""
    arranged = arrange_panels(array, view, width, 4, "i2")
    return arranged.reshape(math.prod(arranged.shape[:3]), -1, 4 * width)


def arrange_bytes(array: Array, view: tuple[int, ...], width: int, group: int) -> Array:
    return fitting(_byte_steps(array, view, width).reshape(-1, 4 * width), group).astype(np.int8)


def arrange_excess(array: Array, view: tuple[int, ...], width: int, group: int) -> Array:
    steps = _byte_steps(array, view, width)
    count, depth, _ = steps.shape
    numbers, weights = excess(steps.reshape(-1, 4 * width), group)
    sums = steps.sum(1, np.int32).reshape(-1, 4).sum(1)
    starts = np.searchsorted(numbers, depth * np.arange(count + 1))
    further = np.column_stack([numbers % depth, weights.astype(np.int8).view(np.int32)])
    return np.concatenate([sums, starts, further.ravel()]).astype(np.int32)


def _copied(plan: Plan, formula: Formula, layout: Layout, tile: Tile, shape: Shape) -> Buffer:
    """Adds a stage that packs an operand which only a run knows."""
    run, across = tile.run, sizes.ceil_divide(layout.columns, tile.width)
    depth = tile.in_steps(layout.depth)
    split = (*layout.batch, layout.groups, across, *depth, tile.width, run)

    def element(index: Shape) -> Expr:
        batch, (group, panel, *taps, k, within, odd) = (
            index[: len(layout.batch)],
            index[len(layout.batch) :],
        )
        column, step = panel * tile.width + within, k * run + odd
        value = formula[(*batch, *taps, step, group * layout.columns + column)]
        margins = [layout.columns - 1 - column, layout.depth[-1] - 1 - step]
        return when(margins, value, const(0, formula.dtype))

    buffer = plan.temporary(formula.dtype, sizes.product(split))
    fill(plan, buffer, Formula(formula.dtype, split, element))
    return plan.alias(buffer, tile.dtype, *shape)


def _decoded(plan: Plan, formula: Formula, layout: Layout, tile: Tile) -> Panels | None:
    """Weights that a formula widens, as from float16 or int4, stay narrow: its leaves pack."""
    index = grid(formula.shape)
    value, column = formula.element(index), sizes.as_symbol(index[-1])
    loads = list(loads_in(value))
    stored = sum(guess(byte_size(buffer)) for buffer in {load.buffer for load in loads})
    if (
        column is None
        or sizes.product(layout.batch) * layout.groups != 1
        or not 0 < 1.5 * stored < guess(sizes.product(formula.shape)) * formula.dtype.itemsize
        or any(isinstance(term, When | Lookup) for term in walk(value))
    ):
        return None
    columns, count = guess(layout.columns), sizes.ceil_divide(layout.columns, tile.width)
    places: dict[Load, tuple[int, Size]] = {}
    for load in (load for load in loads if column in load.free):
        inner = sizes.stride_of(load.address, column)
        if not isinstance(inner, int) or inner < 1 or load.buffer.shape[0] % (inner * columns) != 0:
            return None
        rest = substitute(load.address, {column: 0})
        if not sizes.at_most(within := rest % (inner * columns), inner - 1):
            return None
        places[load] = inner, rest // (inner * columns) * inner + within
    if len(places) != len(loads):
        return None
    params = {buffer: param for param, buffer in plan.kernel.inputs.items()}
    panel, lane = Counter("panel", count), Counter("column", tile.width)
    buffers: dict[tuple[Buffer, int], Buffer] = {}
    swaps: dict[Load, Load] = {}
    for load, (inner, position) in places.items():
        if (load.buffer, inner) not in buffers:
            shape = (count, load.buffer.shape[0] // columns, tile.width)
            buffers[load.buffer, inner] = plan.pack(
                params[load.buffer], load.dtype, shape, arrange_leaf, columns, inner, tile.width
            )
        swaps[load] = buffers[load.buffer, inner][panel.size, position, lane.size]
    value = _in_words(replace(value, swaps, lambda _: True))
    steps = [sizes.as_symbol(i) for i in index[len(layout.batch) : -1]]

    def element(at: Size, k: Shape, within: Size) -> Expr:
        known = {panel: at, lane: within, column: at * tile.width + within}
        result: Expr = substitute(value, known | {s: i for s, i in zip(steps, k) if s})
        return result

    largest = max(buffers.values(), key=lambda buffer: guess(byte_size(buffer)))
    return Panels(element, largest, costly=guess(cost(value)) > 2)


def _in_words(value: Expr) -> Expr:
    """Picks bit fields after widening their bytes, because vectors have no shift of bytes."""

    def widened(x: Expr) -> Expr:
        if isinstance(x, Apply) and x.name in ("and", "or", "shift_right"):
            return apply(x.name, *map(widened, x.operands))
        return x.astype(I32)

    if not isinstance(value, Apply):
        return value
    if value.name == "cast" and value.operands[0].dtype is U8:
        return widened(value.operands[0]).astype(value.dtype)
    return value.rebuild(value.name, value.dtype, tuple(map(_in_words, value.operands)))


def arrange_leaf(array: Array, columns: int, inner: int, width: int) -> Array:
    """`[outer, columns, inner]` as `[panels, outer * inner, width]`."""
    rows = array.reshape(-1, columns, inner).transpose(0, 2, 1).reshape(-1, columns)
    return arrange_panels(rows, (1, 1, len(rows), 1, columns), width, 1, rows.dtype.str)

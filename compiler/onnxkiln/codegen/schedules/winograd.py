"""Convolution with fewer multiplies: transform patches, multiply point by point, transform back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import add

import numpy as np

from onnxkiln_passes.ir import primitives, sizes
from onnxkiln_passes.ir.dtypes import F32, I16, Array, DType
from onnxkiln_passes.ir.evaluate import static
from onnxkiln_passes.ir.expr import Expr, Formula, const, grid, when, within
from onnxkiln_passes.ir.graph import Node
from onnxkiln_passes.ir.sizes import Shape, Size

from ..emitter import Emitter
from ..lanes import cost, guess, lane_of, lanes_in
from ..plan import Plan, Stage, scratch
from .gemm import has_dense_rows
from .loops import materialize
from .panels import arrange_panels, magnitude
from .products import sole_anchor
from .split import Split, next_panel
from .tile import Operands, Rows, Tile
from .toom_cook import ToomCook
from .winograd_choice import Axis, choose_axes

_SKEW = 16  # Spare elements that keep the planes out of each other's cache sets.
_REREAD_COST = 10  # An input whose formula costs more is computed once, by an earlier stage.


def winograd(plan: Plan) -> bool:
    node = sole_anchor(plan, primitives.conv)
    if not node or node.attrs["groups"] != 1 or not plan.kernel.is_constant(node.operands[1]):
        return False
    if not (node.result.dtype is F32 or _stays_exact(plan, node)):
        return False
    if not (axes := choose_axes(plan, node)):
        return False
    _Winograd(plan, node, axes).add_stage()
    return True


def _stays_exact(plan: Plan, node: Node) -> bool:
    """Whether the integers fit: the smallest patch only adds and doubles, a few times an axis."""
    x, w = (magnitude(f.element(grid(f.shape))) for f in plan.kernel.operands(node))
    *taps, channels, _ = static(node.operands[1].shape)
    growth = 2 ** len(taps)
    return (
        node.operands[0].dtype is I16
        and channels % 2 == 0
        and max(x, w) * growth**2 < 2**15
        and x * w * growth * math.prod(taps) * channels < 2**31
    )


def arrange_filters(w: Array, axes: Sequence[Axis], width: int) -> Array:
    """`[*kernel, C, O]` as `[panels, points, pieces * C, width]`. Each axis doubles integers."""
    dtype, run = w.dtype.str, 2 if w.dtype.kind == "i" else 1
    for position, axis in enumerate(axes):
        taps = axis.tap_table()
        w = np.moveaxis(w, position, 0)
        spread = np.zeros((axis.pieces, axis.points, len(w)), np.float64)
        for piece, tap in zip(*np.nonzero(taps < len(w))):
            spread[piece, :, taps[piece, tap]] = axis.rule.filter_matrix()[:, tap]
        mixed = np.tensordot(run * spread.astype(np.float32), w, 1)
        # The points take the kernel axis's place, and the pieces go just before the channels.
        w = np.moveaxis(mixed, (1, 0), (position, -3))
    points, columns = math.prod(axis.points for axis in axes), w.shape[-1]
    return arrange_panels(
        w, (1, points, w.size // points // columns, 1, columns), width, run, dtype
    )


@dataclass(frozen=True)
class _Input:
    """Position `p` of a patch reads `values` at `p - before`, or zero if that is out of range."""

    values: Formula
    before: Shape
    pieces: tuple[int, ...]


class _Winograd:
    def __init__(self, plan: Plan, node: Node, axes: Sequence[Axis]) -> None:
        self.plan, self.node, self.axes = plan, node, axes
        batch, *self.space, self.columns = node.result.shape
        self.tile = Tile.choose(
            plan, node.result.dtype, self.columns, pairs=node.result.dtype is not F32
        )
        dtype = self.tile.dtype
        self.points = math.prod(axis.points for axis in axes)
        (channels,) = static(node.operands[0].shape[-1:])
        self.depth = channels * math.prod(axis.pieces for axis in axes) // (1 + self.tile.pairs)
        self.grid = (batch, *(axis.patches(size) for axis, size in zip(axes, self.space)))
        self.across = sizes.ceil_divide(self.columns, self.tile.width)
        shape = (self.across * self.points, self.depth, self.tile.width)
        if self.tile.pairs:  # Otherwise the filters as given are kept too, for `_redo`.
            plan.replaced.add((node, 1))
        self.filters = plan.pack(
            node.operands[1], dtype, shape, arrange_filters, tuple(axes), self.tile.width
        )
        self.input = self._input()
        self.weight_bytes = 4 * guess(sizes.product(shape))
        self.block = self.tile.rows * self._tiles_a_block()
        self.patches = scratch("patches", dtype, self.points, self.block * self.depth + _SKEW)
        self.pitch: Size = self.tile.width
        self.products = scratch("products", dtype, self.points, self.block * self.pitch + _SKEW)
        if self.across == 1 and self.depth >= self.tile.width:
            # A row is not read again, so its products take its place, in lines already at hand.
            self.products, self.pitch = self.patches, self.depth

    def _tiles_a_block(self) -> int:
        cache, tile_bytes = (
            self.plan.target.cache_bytes,
            4 * self.points * self.tile.rows * self.depth,
        )
        if self.weight_bytes <= cache // 3:
            tiles = max(1, (24 << 10) // tile_bytes)
        elif self.weight_bytes <= 2 * cache:
            tiles = min(max(cache // 2 // tile_bytes, 3), 6)
        else:
            tiles = 6 if self.weight_bytes <= 8 * cache else 9
        return self.plan.knob("block_tiles", tiles, (1, 2, 3, 4, 6, 9, 12))

    def _input(self) -> _Input:
        x, before = (
            self.plan.kernel.operands(self.node)[0],
            tuple(p for p, _ in self.node.attrs["pads"]),
        )
        pieces = tuple(axis.pieces for axis in self.axes)
        if all(axis.stride == 1 for axis in self.axes):
            cheap = has_dense_rows(x) and guess(cost(x.element(grid(x.shape)))) <= _REREAD_COST
            return _Input(x if cheap else materialize(self.plan, x), before, pieces)

        def element_at(i: Shape) -> Expr:
            """The phases of a stride become channels."""
            rank = len(self.axes)
            phases = zip(self.axes, i[1:], i[1 + rank :], before)
            place = [j * axis.stride + phase - p for axis, j, phase, p in phases]
            return when(within(place, x.shape[1:-1]), x[(i[0], *place, i[-1])], const(0, F32))

        space = [n * axis.outputs + axis.taps - 1 for axis, n in zip(self.axes, self.grid[1:])]
        split = materialize(
            self.plan, Formula(F32, (x.shape[0], *space, *pieces, x.shape[-1]), element_at)
        )
        joined = primitives.reshape.define(split, shape=(x.shape[0], *space, self.depth))
        return _Input(joined, (0,) * len(space), (1,) * len(space))

    def add_stage(self) -> None:
        count, tile = sizes.product(self.grid), self.tile
        small = self.weight_bytes <= 8 * self.plan.target.cache_bytes
        fewest = self.plan.knob("fewest_rows", 12 if small else 36, (6, 12, 24, 36, 48))
        split = Split(tile, (), count, self.across, self.block, fewest)

        def body(e: Emitter, task: Size) -> None:
            _, first, rows, first_panel, panels = split.share(e, task)
            with e.loop(rows) as row:
                self._transform_input(e, row, self._corner(e, first + row))
            with e.loop(panels) as step:
                panel = e.index(first_panel + step, self.across)
                self._multiply(e, panel, rows)
                with e.loop(rows) as row:
                    self._finish(e, row, self._corner(e, first + row), panel)

        cycles = self.points * tile.cycles(count, self.depth + 8, self.columns)
        flops = (4 if tile.pairs else 2) * self.points * count * self.depth * self.columns
        self.plan.stages.append(
            Stage(split.tasks, cycles, body, [*dict.fromkeys([self.patches, self.products])], flops)
        )

    def _corner(self, e: Emitter, number: Size) -> Shape:
        """The batch index and first output position of a patch."""
        batch, *place = map(e.index, sizes.unravel(number, self.grid), self.grid)
        return (batch, *(axis.first_output(i) for axis, i in zip(self.axes, place)))

    def _transform_input(self, e: Emitter, row: Size, corner: Shape) -> None:
        source, rules = self.input.values, [axis.rule for axis in self.axes]
        channels, space = source.shape[-1] // (1 + self.tile.pairs), source.shape[1:-1]
        with e.loops(self.input.pieces) as piece:
            start = row * self.depth + sizes.ravel(piece, self.input.pieces) * channels

            def place(point: Sequence[Size]) -> list[Size]:
                steps = zip(self.axes, corner[1:], piece, point, self.input.before)
                return [
                    i + (p * axis.taps + k) * axis.dilation - pad for axis, i, p, k, pad in steps
                ]

            def transform(guarded: bool) -> None:
                def channel(step: Size) -> None:
                    c = self.tile.elements_of(step)

                    def load(point: Shape) -> Expr:
                        value = source[(corner[0], *place(point), c)]
                        return (
                            when(within(place(point), space), value, const(0, source.dtype))
                            if guarded
                            else value
                        )

                    def store(point: Shape, value: Expr) -> None:
                        plane = sizes.ravel(point, [rule.points for rule in rules])
                        e.store(self.patches[plane, start + step], self.tile.joined(e, value, c))

                    _separably(e, rules, ToomCook.transform_input, source.dtype, c, load, store)

                e.vectors(channels, [self.tile.lanes], channel)

            last = place([rule.points - 1 for rule in rules])
            margins = [*place([0] * len(rules)), *(n - 1 - i for n, i in zip(space, last))]
            e.choose(margins, lambda: transform(False), lambda: transform(True))

    def _multiply(self, e: Emitter, panel: Size, rows: Size) -> None:
        tile, far = self.tile, self.weight_bytes > self.plan.target.cache_bytes // 3
        with e.loop(self.points) as point:
            number = panel * self.points + point
            operands = Operands(
                (self.depth,),
                lambda i: lambda k: self.patches[point, i * self.depth + k[0]],
                lambda k, column: self.filters[number, k[0], column],
                next_panel(e, self.filters, number, rows, self.depth, tile) if far else None,
            )

            def store(some: Rows) -> None:
                for (row, sums), column in product(some, tile.columns()):
                    e.store(self.products[point, row * self.pitch + column], sums(column))

            tile.sweep(e, rows, sizes.product(self.grid), operands, store)

    def _finish(self, e: Emitter, row: Size, corner: Shape, panel: Size) -> None:
        if self.tile.pairs:
            self._transform_output(e, row, corner, panel)
            return
        # Every element of a patch reaches the first, second or last point of each axis.
        counts = [axis.points for axis in self.axes]
        points = product(*(sorted({0, 1 % count, count - 1}) for count in counts))
        total = reduce(
            add, (self.products[sizes.ravel(p, counts), row * self.pitch] for p in points)
        )
        with e.when(abs(total) < math.inf):
            self._transform_output(e, row, corner, panel)
        with e.otherwise():
            self._redo(e, corner, panel)

    def _redo(self, e: Emitter, corner: Shape, panel: Size) -> None:
        """The transforms spread an infinity or NaN over the patch, so it is convolved directly."""
        direct = self.plan.kernel.formulas[self.node.result]
        with e.loops([axis.outputs for axis in self.axes]) as offset:
            place = self._output_place(corner, offset)

            def store(columns: Sequence[tuple[Size, Size]]) -> None:
                index = (corner[0], *place, columns[0][1])
                e.store(*self.plan.kernel.finish(index, e.let(direct[index])))

            e.choose(
                [size - 1 - i for size, i in zip(self.space, place)],
                lambda: self.tile.each_column(e, panel, self.columns, store, unrolled=False),
            )

    def _output_place(self, corner: Shape, offset: Sequence[Size]) -> list[Size]:
        return [i + k * axis.dilation for axis, i, k in zip(self.axes, corner[1:], offset)]

    def _transform_output(self, e: Emitter, row: Size, corner: Shape, panel: Size) -> None:
        rules = [axis.rule for axis in self.axes]

        def channel(inside: Size, column: Size) -> None:
            def load(point: Shape) -> Expr:
                plane = sizes.ravel(point, [rule.points for rule in rules])
                return self.products[plane, row * self.pitch + inside]

            def store(offset: Shape, value: Expr) -> None:
                place = self._output_place(corner, offset)
                margins = [size - 1 - i for size, i in zip(self.space, place)]
                index = (corner[0], *place, column)
                value = value >> len(rules) if self.tile.pairs else value
                e.choose(margins, lambda: e.store(*self.plan.kernel.finish(index, value)))

            _separably(e, rules, ToomCook.transform_output, self.tile.dtype, column, load, store)

        self.tile.each_column(e, panel, self.columns, lambda one: channel(*one[0]), unrolled=False)


def _separably(
    e: Emitter,
    rules: Sequence[ToomCook],
    transform: Callable[[ToomCook, Sequence[Expr]], list[Expr]],
    dtype: DType,
    channel: Size,
    load: Callable[[Shape], Expr],
    store: Callable[[Shape, Expr], None],
) -> None:
    """Transform a patch of vectors along each axis in turn."""
    lane = lane_of(channel)
    width = lane.width if lane else 1
    extents = [rule.points for rule in rules]
    for axis, rule in enumerate(rules):
        between = e.local(dtype, *extents, width)
        with e.loops(primitives.put(extents, axis, 1)) as others:
            line = [e.let(load(primitives.put(others, axis, k))) for k in range(rule.points)]
            results = list(map(e.let, transform(rule, line)))
            for k, value in enumerate(results):
                if axis == len(rules) - 1:
                    store(primitives.put(others, axis, k), value)
                else:
                    e.store(between[(*primitives.put(others, axis, k), lanes_in(width))], value)
        extents[axis] = len(results)
        load = lambda point, between=between: between[(*point, lanes_in(width))]  # type: ignore[misc]

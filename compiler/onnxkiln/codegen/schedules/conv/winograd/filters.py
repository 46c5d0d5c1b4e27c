"""Multiplies transformed patches by the filters, which are transformed when compiling."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.dtypes import F32, I32, Array
from onnxkiln_passes.ir.expr import Buffer, Load
from onnxkiln_passes.ir.graph import Node, Value
from onnxkiln_passes.ir.sizes import Shape, Size

from ....emit.emitter import Emitter
from ....emit.typical_sizes import guess
from ....plan import Plan, scratch
from ...matmul.panels.layout import arrange_panels
from ...matmul.panels.rounded import panel_hooks, panel_length, round_panels
from ...matmul.rounding import Rounding
from ...matmul.split import prefetcher
from ...matmul.tile import Operands, Rows, Tile
from .choice import Axis

_SKEW = 16  # Spare elements that keep the planes out of each other's cache sets.


class Filters:
    """`patch` and `product` say where a task keeps its numbers."""

    def __init__(
        self, plan: Plan, node: Node, axes: Sequence[Axis], tile: Tile, steps: int
    ) -> None:
        """Each point of a patch takes `steps` elements of the tile's type."""
        self.plan, self.tile, self.steps, self.timed_steps = plan, tile, steps, steps
        self.points = math.prod(axis.points for axis in axes)
        self.across = guess(sizes.ceil_divide(node.result.shape[-1], tile.width))
        self.bytes = 4 * self.across * self.points * steps * tile.width
        self.block = tile.rows * plan.knob(
            "block_tiles", self._tiles_a_block(), (1, 2, 3, 4, 6, 9, 12)
        )
        self.patches = scratch("patches", tile.dtype, self.points, self.block * steps + _SKEW)
        self.products = scratch(
            "products", node.result.dtype, self.points, self.block * tile.width + _SKEW
        )
        self.scratch = [self.patches, self.products]
        self.transformed = self._pack(node.operands[1], tuple(axes))

    def _pack(self, w: Value, axes: tuple[Axis, ...]) -> Buffer:
        shape = (self.across * self.points, self.steps, self.tile.width)
        return self.plan.pack(w, self.tile.dtype, shape, arrange_transformed, axes, self.tile.width)

    def _tiles_a_block(self) -> int:
        """Larger filters need more rows to pay for reading them."""
        cache = self.plan.target.cache_bytes
        tile_bytes = 4 * self.points * self.tile.rows * self.steps
        if self.bytes <= cache // 3:
            return max(1, (24 << 10) // tile_bytes)
        if self.bytes <= 2 * cache:
            return min(max(cache // 2 // tile_bytes, 3), 6)
        return 6 if self.bytes <= 8 * cache else 9

    def patch(self, point: Size, row: Size, step: Size) -> Load:
        return self.patches[point, row * self.steps + step]

    def finish_patch(self, e: Emitter, row: Size) -> None:
        """Called once all of a row's `patch` is stored."""

    def product(self, point: Size, row: Size, column: Size) -> Load:
        return self.products[point, row * self.tile.width + column]

    def multiply(self, e: Emitter, panel: Size, rows: Size, all_rows: Size) -> None:
        tile, far = self.tile, self.bytes > self.plan.target.cache_bytes // 3
        with e.loop(self.points) as point:
            number = panel * self.points + point
            operands = self._operands(point, number)
            if far:
                depth = sizes.product(operands.depth)
                ahead = prefetcher(e, self.transformed, number + 1, rows, depth, tile)
                operands = replace(operands, prefetch=ahead)

            def store(some: Rows) -> None:
                for (row, sums), column in product(some, tile.columns()):
                    e.store(self.product(point, row, column), sums(column))

            tile.sweep(e, rows, all_rows, operands, store)

    def _operands(self, point: Size, number: Size) -> Operands:
        return Operands(
            (self.steps,),
            lambda i: lambda k: self.patch(point, i, k[0]),
            lambda k, column: self.transformed[number, k[0], column],
        )


class RoundedFilters(Filters):
    """Each point of each patch has its own scales, and so has each point of a filter."""

    def __init__(
        self, plan: Plan, node: Node, axes: Sequence[Axis], tile: Tile, rounding: Rounding
    ) -> None:
        self.rounding, plan.form = rounding, rounding.form
        super().__init__(plan, node, axes, tile, rounding.blocks * rounding.words)
        self.timed_steps = rounding.float_steps
        self.unrounded = scratch("unrounded", F32, self.points, rounding.depth + _SKEW)
        self.scratch.append(self.unrounded)

    def _pack(self, w: Value, axes: tuple[Axis, ...]) -> Buffer:
        shape = (self.across * self.points, panel_length(self.rounding, 1), self.tile.width)
        return self.plan.pack(w, I32, shape, arrange_rounded, axes, self.tile.width, self.rounding)

    def patch(self, point: Size, row: Size, step: Size) -> Load:
        return self.unrounded[point, step]

    def finish_patch(self, e: Emitter, row: Size) -> None:
        with e.loop(self.points) as point:
            self.rounding.round_row(e, lambda k: self.unrounded[point, k], self._words(point, row))

    def _words(self, point: Size, row: Size) -> Callable[[Shape], Load]:
        stored = (self.block, self.rounding.blocks, self.rounding.words)
        return lambda k: self.patches[point, sizes.ravel((row, *k), stored)]

    def _operands(self, point: Size, number: Size) -> Operands:
        return Operands(
            (self.rounding.blocks, self.rounding.steps),
            lambda i: self._words(point, i),
            **panel_hooks(self.transformed, number, self.rounding, ()),
        )


def arrange_rounded(w: Array, axes: Sequence[Axis], width: int, rounding: Rounding) -> Array:
    panels = arrange_transformed(w, axes, width)
    return round_panels(panels.reshape(-1, 1, rounding.depth, width), rounding)


def arrange_transformed(w: Array, axes: Sequence[Axis], width: int) -> Array:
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

"""Multiplies transformed patches by the filters, which are transformed when compiling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.dtypes import Array
from onnxkiln_passes.ir.evaluate import static
from onnxkiln_passes.ir.expr import Load
from onnxkiln_passes.ir.graph import Node
from onnxkiln_passes.ir.sizes import Size

from ....emit.emitter import Emitter
from ....emit.typical_sizes import guess
from ....plan import Plan, scratch
from ...matmul.panels.layout import arrange_panels
from ...matmul.split import prefetcher
from ...matmul.tile import Operands, Rows, Tile
from .choice import Axis

_SKEW = 16  # Spare elements that keep the planes out of each other's cache sets.


class Filters:
    """`patch` and `product` say where a task keeps its numbers."""

    def __init__(self, plan: Plan, node: Node, axes: Sequence[Axis], tile: Tile) -> None:
        self.plan, self.tile = plan, tile
        *_, channels, columns = static(node.operands[1].shape)
        self.points = math.prod(axis.points for axis in axes)
        self.depth = channels * math.prod(axis.pieces for axis in axes) // tile.instruction.depth
        self.across = guess(sizes.ceil_divide(columns, tile.width))
        self.bytes = 4 * self.across * self.points * self.depth * tile.width
        self.block = tile.rows * plan.knob(
            "block_tiles", self._tiles_a_block(), (1, 2, 3, 4, 6, 9, 12)
        )
        self.patches = scratch("patches", tile.dtype, self.points, self.block * self.depth + _SKEW)
        self.products = scratch(
            "products", tile.dtype, self.points, self.block * tile.width + _SKEW
        )
        shape = (self.across * self.points, self.depth, tile.width)
        self.transformed = plan.pack(
            node.operands[1], tile.dtype, shape, arrange_transformed, tuple(axes), tile.width
        )

    def _tiles_a_block(self) -> int:
        """Larger filters need more rows to pay for reading them."""
        cache = self.plan.target.cache_bytes
        tile_bytes = 4 * self.points * self.tile.rows * self.depth
        if self.bytes <= cache // 3:
            return max(1, (24 << 10) // tile_bytes)
        if self.bytes <= 2 * cache:
            return min(max(cache // 2 // tile_bytes, 3), 6)
        return 6 if self.bytes <= 8 * cache else 9

    def patch(self, point: Size, row: Size, step: Size) -> Load:
        return self.patches[point, row * self.depth + step]

    def product(self, point: Size, row: Size, column: Size) -> Load:
        return self.products[point, row * self.tile.width + column]

    def multiply(self, e: Emitter, panel: Size, rows: Size, all_rows: Size) -> None:
        tile, far = self.tile, self.bytes > self.plan.target.cache_bytes // 3
        with e.loop(self.points) as point:
            number = panel * self.points + point
            operands = Operands(
                (self.depth,),
                lambda i: lambda k: self.patch(point, i, k[0]),
                lambda k, column: self.transformed[number, k[0], column],
                prefetcher(e, self.transformed, number + 1, rows, self.depth, tile)
                if far
                else None,
            )

            def store(some: Rows) -> None:
                for (row, sums), column in product(some, tile.columns()):
                    e.store(self.product(point, row, column), sums(column))

            tile.sweep(e, rows, all_rows, operands, store)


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

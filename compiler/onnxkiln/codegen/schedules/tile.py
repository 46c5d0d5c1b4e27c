"""The register-tile micro-kernel under every matrix product, convolution and attention."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from operator import add

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.dtypes import DType
from onnxkiln_passes.ir.expr import Expr, const
from onnxkiln_passes.ir.sizes import Shape, Size

from ..emitter import Emitter
from ..lanes import guess, lanes_in
from ..lowering import multiply_add, raw
from ..plan import Plan

_IN_FLIGHT = 8  # Independent sums that keep the multipliers busy: their latency times their number.
_UNROLLED_DEPTH = 9

Row = Callable[[Size], Expr]  # A row of the tile, by column.


@dataclass(frozen=True)
class Operands:
    """The hooks through which a tile reads `rows x depth` and `depth x width`."""

    depth: Shape
    left: Callable[[Size, Shape], Expr]
    right: Callable[[Shape, Size], Expr]
    # Called every few steps with the tile's first row and the step, to start reading later data.
    prefetch: Callable[[Size, Size], None] | None = None


@dataclass(frozen=True)
class Tile:
    dtype: DType
    rows: int
    vectors: int
    lanes: int
    unroll: int = 4
    pairs: bool = False  # Each element of the operands is two int16.

    @staticmethod
    def choose(plan: Plan, dtype: DType, columns: Size, *, pairs: bool = False) -> Tile:
        """The tile that fills the registers and wastes the fewest columns."""
        lanes, registers = plan.target.lanes(dtype.itemsize), plan.target.registers

        def rows(vectors: int) -> int:
            return min((registers - 1 - pairs - vectors) // vectors, 12 if registers > 16 else 8)

        def price(vectors: int) -> float:
            loads_a_product = (rows(vectors) + vectors) / (rows(vectors) * vectors)
            padded = sizes.ceil_divide(max(1, guess(columns)), vectors * lanes) * vectors
            return guess(padded) * (max(1, loads_a_product * 1.1) + 0.01 * (vectors == 3))

        choices = (2, 3, 1) if registers == 16 else (4, 3, 2, 1)
        vectors = plan.knob("tile_vectors", min(choices, key=price), choices)
        height = plan.knob(
            "tile_rows", rows(vectors), range(max(1, rows(vectors) - 2), rows(vectors) + 1)
        )
        return Tile(dtype, height, vectors, lanes, plan.knob("unroll", 4, (2, 4, 8)), pairs)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def columns(self) -> list[Size]:
        return [j * self.lanes + lanes_in(self.lanes) for j in range(self.vectors)]

    def cycles(self, rows: Size, depth: Size, columns: Size) -> Size:
        """With few rows, reading the right operand takes longer than multiplying."""
        return sizes.maximum(rows, 4) * depth * sizes.ceil_divide(columns, 2 * self.lanes)

    def sweep(
        self,
        e: Emitter,
        count: Size,
        operands: Operands,
        store: Callable[[Size, Row], None],
        *,
        inline: bool = True,
        tails: Sequence[int] | None = None,
    ) -> None:
        """Multiply `count` rows, a tile at a time, and `store` each.

        With `inline`, a whole tile is stored straight from its registers, by one copy of `store`
        for each row. `tails` are the numbers of rows that may be left after the whole tiles.
        """
        whole, left = count // self.rows, count % self.rows
        if whole != 0:
            with e.loop(whole) as block:
                self._run(e, block * self.rows, self.rows, (self.rows,), operands, store, inline)
        if isinstance(left, int):
            tails = (left,)
        heights = tuple(n for n in (range(self.rows) if tails is None else tails) if n)
        if heights:
            run = partial(self._run, e, whole * self.rows, left, heights, operands, store, False)
            e.choose([left - 1], run)

    def _run(
        self,
        e: Emitter,
        first: Size,
        count: Size,
        heights: tuple[int, ...],
        operands: Operands,
        store: Callable[[Size, Row], None],
        inline: bool,
    ) -> None:
        results = e.local(self.dtype, max(heights), self.width)

        def multiply(height: int) -> None:
            for i, sums in enumerate(self._multiply(e, first, height, operands)):
                for column, value in zip(self.columns(), sums):
                    e.store(results[i, column], value)

        def pick(options: tuple[int, ...]) -> None:
            if len(options) == 1:
                multiply(options[0])
            else:
                e.choose(
                    [options[0] - count], lambda: multiply(options[0]), lambda: pick(options[1:])
                )

        pick(heights)
        if inline:
            for row in range(heights[0]):
                store(first + row, lambda column: results[row, column])
        else:
            with e.loop(heights[0] if len(heights) == 1 else count) as i:
                store(first + i, lambda column: results[i, column])

    def _multiply(
        self, e: Emitter, first: Size, height: int, operands: Operands
    ) -> list[list[Expr]]:
        chains = min(self.unroll, max(1, _IN_FLIGHT // (height * self.vectors)))
        sums = e.local(self.dtype, chains, height, self.width)
        cells = list(product(range(height), self.columns()))
        for chain, (i, column) in product(range(chains), cells):
            e.store(sums[chain, i, column], const(0, self.dtype))
        for steps in self.steps(e, operands.depth):
            for n, k in enumerate(steps):
                if operands.prefetch and n % 2 == 0:
                    operands.prefetch(first, sizes.ravel(k, operands.depth))
                rights = [e.let(operands.right(k, column)) for column in self.columns()]
                for i in range(height):
                    left = e.let(operands.left(first + i, k))
                    for column, right in zip(self.columns(), rights):
                        cell = sums[n % chains, i, column]
                        e.store(cell, self._multiply_add(left, right, cell))
        return [
            [
                reduce(add, (sums[chain, i, column] for chain in range(chains)))
                for column in self.columns()
            ]
            for i in range(height)
        ]

    def _multiply_add(self, left: Expr, right: Expr, total: Expr) -> Expr:
        return (
            total + raw("dot_pairs", left, right)
            if self.pairs
            else multiply_add(left, right, total)
        )

    def steps(self, e: Emitter, depth: Shape) -> Iterator[list[Shape]]:
        """Opens loops over `depth`, and in each yields the indices to unroll."""
        inner: list[Shape] = [()]
        while depth and isinstance(depth[-1], int) and depth[-1] * len(inner) <= _UNROLLED_DEPTH:
            inner = [(k, *rest) for k in range(depth[-1]) for rest in inner]
            depth = depth[:-1]
        if len(inner) != 1 or not depth:
            with e.loops(depth) as outer:
                yield [outer + rest for rest in inner]
            return
        with e.loops(depth[:-1]) as outer:
            whole, left = depth[-1] // self.unroll, depth[-1] % self.unroll
            with e.loop(whole) as step:
                yield [(*outer, step * self.unroll + k, *inner[0]) for k in range(self.unroll)]
            if left != 0:
                with e.loop(left) as step:
                    yield [(*outer, whole * self.unroll + step, *inner[0])]


def store_columns(
    e: Emitter,
    tile: Tile,
    panel: Size,
    columns: Size,
    store: Callable[[Size, Size], None],
    *,
    unrolled: bool = True,
) -> None:
    """Calls `store(column in the tile, column in the result)` for the columns that exist."""
    whole, left = columns // tile.width, columns % tile.width

    def full() -> None:
        if unrolled:
            for column in tile.columns():
                store(column, panel * tile.width + column)
        else:
            e.vectors(tile.width, [tile.lanes], lambda c: store(c, panel * tile.width + c))

    def ragged() -> None:
        e.vectors(left, [tile.lanes], lambda column: store(column, whole * tile.width + column))

    e.choose([] if left == 0 else [whole - 1 - panel], full, ragged)

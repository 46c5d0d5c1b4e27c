"""A product in tiles: a block stages slices of both operands in shared memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product as pairs
from typing import NamedTuple

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.evaluate import static
from onnxkiln_passes.ir.expr import Buffer, Expr, const, grid, when
from onnxkiln_passes.ir.sizes import Counter, Shape, Size

from ...emit.formulas import loads_in
from ...emit.lanes import is_dense
from ...emit.sums import in_blocks
from ...product import BLOCK_DEPTH, LONG_DEPTH, Product
from ..emitter import DeviceEmitter
from ..limits import THREADS
from ..plan import GpuPlan, Grid

Operand = Callable[[Shape, Size, Size], Expr]  # By batch, row or column, and step.

_SIDE = 16  # A block's threads are a square.
_DEPTH = 16
_BUSY_BLOCKS = 64


def flops(product: Product) -> Size:
    return 2 * sizes.product([*product.batch, *product.rows, *product.depth, product.columns])


def tiles(product: Product, height: int, width: int) -> Shape:
    down = sizes.ceil_divide(sizes.product(product.rows), height)
    return (*product.batch, down, sizes.ceil_divide(product.columns, width))


class _Side(NamedTuple):
    operand: Operand
    extent: Size  # The product's rows or columns.
    first: Size  # The tile's.
    lines: int


class Tile:
    """One block's part of a product."""

    def __init__(
        self, e: DeviceEmitter, product: Product, block: Size, height: int, width: int
    ) -> None:
        *batch, down, along = e.unravel(block, tiles(product, height, width))
        self.e, self.product, self.batch = e, product, tuple(batch)
        self.depth = sizes.product(product.depth)
        self.sides = (
            _Side(self._left, sizes.product(product.rows), down * height, height),
            _Side(self._right, product.columns, along * width, width),
        )

    def _left(self, batch: Shape, row: Size, k: Size) -> Expr:
        product = self.product
        rows, steps = sizes.unravel(row, product.rows), sizes.unravel(k, product.depth)
        return product.left[product.window(batch, rows, steps)]

    def _right(self, batch: Shape, column: Size, k: Size) -> Expr:
        return self.product.right_element(batch, sizes.unravel(k, self.product.depth), column)

    def element(self, side: int, line: Size, k: Size) -> Expr:
        """Of the left (0) or right (1) operand, at a row or column of the tile. Zero outside."""
        (operand, extent, first, _), depth = self.sides[side], self.depth
        inside = operand(self.batch, self.e.index(first + line, extent), self.e.index(k, depth))
        return when([extent - 1 - first - line, depth - 1 - k], inside, const(0, inside.dtype))

    def shares(self, side: int, thread: Size, threads: int, depth: int) -> Iterator[Shape]:
        """The (line, step) places that a thread stages. Neighbours read neighbouring memory."""
        operand, extent, _, lines = self.sides[side]
        line = Counter("line", extent)
        sample = operand(grid(self.product.batch), line.size, sizes.symbol("step"))
        across = all(is_dense(load, line) for load in loads_in(sample))
        for start in range(0, lines * depth, threads):
            if across:
                yield sizes.unravel(start + thread, (depth, lines))[::-1]
            else:
                yield sizes.unravel(start + thread, (lines, depth))

    def stages(self, sums: Buffer, depth: int) -> Iterator[Size]:
        """Opens a loop over slices of this `depth`. A long float sum is added up in blocks."""
        e, count = self.e, sizes.ceil_divide(self.depth, depth)
        if not sums.dtype.is_float or sizes.at_most(self.depth, LONG_DEPTH):
            with e.loop(count) as stage:
                yield stage
            return
        (length,), run = static(sums.shape), BLOCK_DEPTH // depth
        cells = [sums[n] for n in range(length)]
        for (block,) in in_blocks(e, cells, [sizes.ceil_divide(count, run)]):
            with e.loop(sizes.minimum(run, count - block * run)) as stage:
                yield e.index(block * run + stage, count)

    def store(
        self,
        plan: GpuPlan,
        sums: Buffer,
        place: Callable[[Size], Shape],
        unscale: Callable[[Expr, Size, Size], Expr] = lambda total, *_: total,
    ) -> None:
        """Finishes each of a thread's sums, whose row and column in the tile `place` gives.

        `unscale` takes a sum, its row in the tile and its column in the result.
        """
        e, (count,) = self.e, sums.shape
        assert isinstance(count, int)
        # The loop indexes a copy, because that keeps the sums themselves in registers.
        copy = e.local(sums.dtype, count)
        for n in range(count):
            e.store(copy[n], sums[n])
        with e.loop(count) as k:
            at = [side.first + line for side, line in zip(self.sides, place(k))]
            extents = [side.extent for side in self.sides]

            def finish() -> None:
                row, column = map(e.index, at, extents)
                rows = sizes.unravel(row, self.product.rows)
                index = self.product.index(self.batch, rows, column)
                e.store(*plan.kernel.finish(index, e.let(unscale(copy[k], place(k)[0], index[-1]))))

            e.choose([extent - 1 - i for i, extent in zip(at, extents)], finish)


def tiled_grid(plan: GpuPlan, product: Product, active: Size, tf32: bool | None) -> Grid:
    dtype = plan.kernel.anchors[0].result.dtype
    narrow = next((n for n in (1, 2) if sizes.at_most(product.columns, n * _SIDE)), 4)
    blocks = sizes.product(tiles(product, 4 * _SIDE, narrow * _SIDE))
    few = isinstance(blocks, int) and blocks < _BUSY_BLOCKS
    down = plan.knob("thread_rows", 2 if few else 4, (1, 2, 4, 8))
    along = plan.knob("thread_columns", narrow, (1, 2, 4))
    counts = (down, along)

    def body(e: DeviceEmitter, block: Size, thread: Size) -> None:
        tile = Tile(e, product, block, down * _SIDE, along * _SIDE)
        own = e.unravel(thread, (_SIDE, _SIDE))
        # The extra element spreads a column over the memory's banks.
        staged = [e.shared(dtype, _DEPTH, count * _SIDE + 1) for count in counts]
        sums = e.zeros(dtype, down * along)
        for stage in tile.stages(sums, _DEPTH):
            for side, memory in enumerate(staged):
                for line, k in tile.shares(side, thread, THREADS, _DEPTH):
                    value = tile.element(side, line, stage * _DEPTH + k)
                    e.store(memory[k, line], value.astype(dtype))
            e.barrier()
            with e.loop(_DEPTH) as k:
                left, right = (
                    [e.let(memory[k, i * _SIDE + first]) for i in range(count)]
                    for memory, first, count in zip(staged, own, counts)
                )
                for at, (a, b) in enumerate(pairs(left, right)):
                    e.accumulate(sums[at], a * b)
            e.barrier()
        tile.store(
            plan,
            sums,
            lambda k: tuple(i * _SIDE + j for i, j in zip(sizes.unravel(k, counts), own)),
        )

    blocks = sizes.product(tiles(product, down * _SIDE, along * _SIDE))
    return Grid(blocks, body, active, flops=flops(product), tf32=tf32)

"""Rows that each choose a matrix, as tokens choose experts.

The rows are sorted by their choice, so a matrix is read once for a block of them, and one that no
row chose is never read.
"""

from __future__ import annotations

from dataclasses import dataclass

from onnxkiln_passes.ir import composites, sizes
from onnxkiln_passes.ir.dtypes import F32, I64
from onnxkiln_passes.ir.expr import Buffer, Expr, Formula, Load, const, lookup
from onnxkiln_passes.ir.graph import Node
from onnxkiln_passes.ir.op import compose
from onnxkiln_passes.ir.sizes import Shape, Size

from ...emit.emitter import Emitter
from ...plan import THREADS, Plan, Stage, scratch
from ...product import Layout, matrix_product, sole_anchor
from ..loops import fill, materialize
from .multiplier import Multiplier
from .panels import panels
from .panels.layout import Panels
from .panels.nonconstant import transposed
from .products import TiledProduct
from .tile import Tile

_SHARES_A_THREAD = 4


@dataclass(frozen=True)
class _Sorted:
    sources: Buffer  # The row at each place.
    places: Buffer  # The place of each row.
    blocks: Buffer  # Each block's group, first place and number of rows. Spare ones have no rows.


def grouped(plan: Plan) -> bool:
    node = sole_anchor(plan.kernel, composites.grouped_matmul)
    if not node or node.result.dtype is not F32:
        return False
    (a, b, choices), (rows, columns) = plan.kernel.operands(node), node.result.shape
    depth, all_columns = b.shape
    tile = Tile.choose(plan, F32, columns, depth)
    if not (right := _panels(plan, node, tile)):
        return False
    most_rows = tile.rows * plan.knob("block_tiles", 16, (4, 8, 16, 32, 64))
    order = _sort(plan, choices, node.attrs["groups"], most_rows)
    left = materialize(
        plan, Formula(F32, a.shape, lambda i: a[lookup(order.sources[i[0]], rows), i[1]])
    )
    product = TiledProduct.of(matrix_product(left, b, (rows, all_columns)), tile, right)
    # Neighbouring matrices may share a panel, and then each computes all of it.
    aligned = columns % tile.width == 0
    sums = plan.temporary(F32, rows, columns if aligned else columns + 2 * tile.width)
    _multiply(plan, product, order.blocks, columns, sums)

    def element(i: Shape) -> Expr:
        group = lookup(choices[i[:1]], node.attrs["groups"])
        skipped = 0 if aligned else group * columns % tile.width
        return sums[lookup(order.places[i[0]], rows), skipped + i[1]]

    kernel = plan.kernel
    known = {x: kernel.formulas[x] for x in kernel.body.params}
    known[node.result] = Formula(F32, node.result.shape, element)
    fill(plan, kernel.output, compose(kernel.body, known)[kernel.result])
    return True


def _panels(plan: Plan, node: Node, tile: Tile) -> Panels | None:
    """None if a run would have to copy every matrix."""
    b = plan.kernel.operands(node)[1]
    layout = Layout((), b.shape[:1], 1, b.shape[1])
    if plan.kernel.is_constant(node.operands[1]):
        return panels(plan, node, layout, tile, None)
    shape = (sizes.ceil_divide(b.shape[1], tile.width), b.shape[0], tile.width)
    return transposed(plan, b, layout, tile, shape)


def _sort(plan: Plan, choices: Formula, groups: Size, most_rows: int) -> _Sorted:
    """A counting sort."""
    (rows,) = choices.shape
    most_blocks = sizes.minimum(rows, groups + rows // most_rows)
    order = _Sorted(*(plan.temporary(I64, *s) for s in ([rows], [rows], [most_blocks, 3])))
    cursors = scratch("cursors", I64, groups)

    def body(e: Emitter, _: Size) -> None:
        def cursor(row: Size) -> Load:
            return cursors[e.index(lookup(choices[row,], groups))]

        def clear(buffer: Buffer) -> None:
            with e.loops(buffer.shape) as index:
                e.store(buffer[index], const(0, I64))

        totals = e.local(I64, 2)
        placed, listed = totals[0], totals[1]
        for buffer in (cursors, order.blocks, totals):
            clear(buffer)
        with e.loop(rows) as row:
            tally = cursor(row)
            e.store(tally, tally + 1)
        with e.loop(groups) as group:
            count, first = e.read_index(cursors[group]), e.read_index(placed)
            e.store(cursors[group], placed)
            e.store(placed, const(first + count, I64))
            with e.loop(sizes.ceil_divide(count, most_rows)) as part:
                block, before = e.read_index(listed), part * most_rows
                entry = (group, first + before, sizes.minimum(count - before, most_rows))
                for field, number in enumerate(entry):
                    e.store(order.blocks[block, field], const(number, I64))
                e.store(listed, listed + 1)
        with e.loop(rows) as row:
            place = e.read_index(following := cursor(row))
            e.store(following, following + 1)
            e.store(order.sources[place], const(row, I64))
            e.store(order.places[row], const(place, I64))

    plan.stages.append(Stage(1, 4 * (rows + groups), body, [cursors]))
    return order


def _multiply(
    plan: Plan, product: TiledProduct, blocks: Buffer, columns: Size, sums: Buffer
) -> None:
    """A task takes a share of the panels that hold one block's matrix."""
    tile, multiplier = product.tile, Multiplier(plan, product, inline=True)
    (rows,), (depth,) = product.rows, product.depth
    shares = sizes.minimum(sizes.ceil_divide(columns, tile.width), _SHARES_A_THREAD * THREADS)

    def body(e: Emitter, task: Size) -> None:
        parts = e.index(shares)
        block, share = map(e.index, sizes.unravel(task, (blocks.shape[0], parts)))
        group, first_row, count = (e.read_index(blocks[block, field]) for field in range(3))
        first = e.index(group * columns // tile.width)
        span = e.index(sizes.ceil_divide((group + 1) * columns, tile.width) - first)
        start, stop = (e.index(k * span // parts) for k in (share, share + 1))

        def finish(row: Size, _: Size, column: Size, total: Expr) -> tuple[Load, Expr]:
            return sums[first_row + row, column - first * tile.width], total

        left = multiplier.left_in_place(e, (), first_row)
        with e.loop((stop - start) * sizes.minimum(count, 1)) as step:
            panel = e.index(first + start + step)
            multiplier.emit(e, (), panel, count, count, left, finish, lambda _: None)

    cycles = tile.cycles(rows + 3 * blocks.shape[0], depth, columns)
    flops = 2 * rows * depth * columns
    plan.stages.append(Stage(blocks.shape[0] * shares, cycles, body, multiplier.scratch, flops))

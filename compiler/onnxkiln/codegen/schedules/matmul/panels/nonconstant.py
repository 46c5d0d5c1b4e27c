"""Panels of an operand that only a run knows."""

from __future__ import annotations

from functools import partial

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.expr import Buffer, Expr, Formula, Load, const, grid, when
from onnxkiln_passes.ir.sizes import Shape, Size

from ....emit.emitter import Emitter
from ....emit.transposition import copy_across
from ....plan import Plan
from ....product import Layout
from ...loops import fill
from ..tile import Tile
from .layout import Panels, Sweep


def transposed(
    plan: Plan, formula: Formula, layout: Layout, tile: Tile, shape: Shape
) -> Panels | None:
    """Each task transposes a matrix whose columns are contiguous, as in `q @ k.T`."""
    *batch, k, column = index = grid(formula.shape)
    load = formula.element(index)
    if (
        len(layout.depth) > 1
        or not isinstance(load, Load)
        or sizes.ravel([*batch, column, k], [*layout.batch, layout.columns, *layout.depth])
        != load.address
    ):
        return None
    across = sizes.ceil_divide(layout.columns, tile.width)

    def unpack(e: Emitter, at: Size, into: Buffer) -> None:
        *lead, panel = map(e.index, sizes.unravel(at, (*layout.batch, across)))

        def read(j: Size, step: Size) -> Expr:
            return formula[(*lead, step, sizes.minimum(panel * tile.width + j, layout.columns - 1))]

        copy_across(
            e,
            tile.width,
            layout.depth[0],
            tile.lanes,
            read,
            lambda j, step, x: e.store(into[step, j], x),
        )

    def multiply(e: Emitter, panel: Size, rows: Sweep) -> None:
        rows.unpacked(partial(unpack, e, panel))

    stream = plan.alias(load.buffer, load.dtype, *shape)
    return Panels(stream, multiply, unpacks=True, always_unpacks=True)


def copied(plan: Plan, formula: Formula, layout: Layout, tile: Tile, shape: Shape) -> Buffer:
    """Adds a stage that packs an operand which only a run knows."""
    run, across = tile.instruction.depth, sizes.ceil_divide(layout.columns, tile.width)
    depth = tile.in_steps(layout.depth)
    split = (*layout.batch, layout.groups, across, *depth, tile.width, run)

    def element(index: Shape) -> Expr:
        batch = index[: len(layout.batch)]
        group, panel, *taps, k, within, odd = index[len(layout.batch) :]
        column, step = panel * tile.width + within, k * run + odd
        value = formula[(*batch, *taps, step, group * layout.columns + column)]
        margins = [layout.columns - 1 - column, layout.depth[-1] - 1 - step]
        return when(margins, value, const(0, formula.dtype))

    buffer = plan.temporary(formula.dtype, sizes.product(split))
    fill(plan, buffer, Formula(formula.dtype, split, element))
    return plan.alias(buffer, tile.dtype, *shape)

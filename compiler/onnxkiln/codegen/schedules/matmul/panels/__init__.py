"""The right operand of a product, laid out so that a tile reads it front to back."""

from __future__ import annotations

from collections.abc import Callable

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.dtypes import I8, I16, I32
from onnxkiln_passes.ir.expr import Buffer, Expr, grid
from onnxkiln_passes.ir.graph import Node
from onnxkiln_passes.ir.sizes import Size

from ....emit.emitter import Emitter
from ....emit.intrinsics import raw
from ....plan import Plan
from ....product import Layout
from ..integers import Bytes, span
from ..tile import Tile
from .encoded import encoded
from .layout import Panels, Sweep, arrange_panels
from .narrow import decoded
from .nonconstant import copied, transposed
from .of_bytes import of_bytes


def panels(plan: Plan, node: Node, layout: Layout, tile: Tile, bytes_: Bytes | None) -> Panels:
    source, formula = node.operands[1], plan.kernel.operands(node)[1]
    depth = tile.in_steps(layout.depth)
    count = (
        sizes.product(layout.batch) * layout.groups * sizes.ceil_divide(layout.columns, tile.width)
    )
    shape = (count, sizes.product(depth), tile.width)
    run = tile.instruction.depth

    def plain(buffer: Buffer, read: Callable[[Expr], Expr] = lambda word: word) -> Panels:
        def multiply(_: Emitter, panel: Size, rows: Sweep) -> None:
            rows.in_tiles(lambda k, column: read(buffer[panel, sizes.ravel(k, depth), column]))

        return Panels(buffer, multiply)

    if not plan.kernel.is_constant(source):
        found = transposed(plan, formula, layout, tile, shape) if run == 1 else None
        return found or plain(copied(plan, formula, layout, tile, shape))
    plan.replaced.add((node, 1))
    *taps, channels = layout.depth
    view = (
        sizes.product(layout.batch),
        sizes.product(taps),
        channels,
        layout.groups,
        layout.columns,
    )
    if plan.kernel.encodings.get(source):
        return encoded(plan, source, tile, view, depth)
    if run == 1 and (found := decoded(plan, source, layout, tile)):
        return found
    if bytes_:
        return of_bytes(plan, source, shape, depth, bytes_, view)
    low, high = span(formula.element(grid(formula.shape))) if run == 2 else formula.dtype.limits
    if I8.limits[0] <= low and high <= I8.limits[1]:
        narrow = plan.pack(
            source, I16, shape, arrange_panels, view, tile.width, run, I8.storage.str
        )
        return plain(narrow, lambda pair: raw("widen_pair", pair, dtype=I32))
    stored = formula.dtype.storage.str
    return plain(
        plan.pack(source, tile.dtype, shape, arrange_panels, view, tile.width, run, stored)
    )

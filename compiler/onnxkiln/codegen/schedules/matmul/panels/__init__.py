"""The right operand of a product, laid out so that a tile reads it front to back."""

from __future__ import annotations

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.dtypes import I8, I16, I32
from onnxkiln_passes.ir.expr import Expr, grid
from onnxkiln_passes.ir.graph import Node
from onnxkiln_passes.ir.sizes import Shape, Size

from ....emit.intrinsics import raw
from ....plan import Plan
from ..integers import Bytes, span
from ..tile import Tile
from .layout import Layout, Panels, arrange_panels
from .narrow import decoded
from .nonconstant import copied, turned
from .of_bytes import of_bytes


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
        if tile.run == 1 and (found := decoded(plan, formula, layout, tile)):
            return found
        view = (
            sizes.product(layout.batch),
            sizes.product(layout.depth[:-1]),
            layout.depth[-1],
            layout.groups,
            layout.columns,
        )
        if bytes_:
            return of_bytes(plan, source, shape, depth, bytes_, (view, tile.width, tile.group))
        if tile.run == 2:
            low, high = span(formula.element(grid(formula.shape)))
            narrow = low >= -128 and high <= 127
        options = (view, tile.width, tile.run, (I8 if narrow else formula.dtype).storage.str)
        buffer = plan.pack(source, I16 if narrow else tile.dtype, shape, arrange_panels, *options)
    elif tile.run == 1 and (found := turned(plan, formula, layout, tile, shape)):
        return found
    else:
        buffer = copied(plan, formula, layout, tile, shape)

    def element(panel: Size, k: Shape, column: Size) -> Expr:
        load = buffer[panel, sizes.ravel(k, depth), column]
        return raw("widen_pair", load, dtype=I32) if narrow else load

    return Panels(element, buffer)

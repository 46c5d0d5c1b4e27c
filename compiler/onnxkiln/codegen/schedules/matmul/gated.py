"""A product whose columns are gates, and the cell that combines them, as in an LSTM or SwiGLU.

A task takes the same panel of every gate, so the gates never leave its core.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxkiln_passes.ir import primitives, sizes
from onnxkiln_passes.ir.evaluate import static
from onnxkiln_passes.ir.expr import Expr, Formula, Load
from onnxkiln_passes.ir.op import compose
from onnxkiln_passes.ir.regions import cell_states, gate_slices
from onnxkiln_passes.ir.sizes import Size

from ...emit.emitter import Emitter
from ...kernel import flat
from ...plan import Plan, scratch
from ...product import sole_anchor
from ..loops import fill
from .blocks import Blocks, Multiply
from .multiplier import prefetch_epilogue
from .rounded import product_in_form
from .split import Share

_FETCHED_ROWS = 16


def gated(plan: Plan) -> bool:
    kernel, node = plan.kernel, sole_anchor(plan.kernel, primitives.matmul)
    if not node or not (slices := gate_slices(kernel.body, node.result)):
        return False
    gates, product = slices[0].operands[0], product_in_form(plan, node)
    (columns, units), tile = static([gates.shape[-1], slices[0].result.shape[-1]]), product.tile
    params = {x: kernel.formulas[x] for x in kernel.body.params}
    if units % tile.width or not plan.knob("fuse", True, (False, True)):
        whole = plan.temporary(gates.dtype, gates.count)
        Blocks(plan, product, gates).store(whole)
        known = params | {gates: flat(whole, gates.shape)}
        for result, output in kernel.outputs.items():
            fill(plan, output, compose(kernel.body, known)[result])
            known[result] = flat(plan.alias(output, result.dtype, result.count), result.shape)
        return True
    blocks = Blocks(plan, product, gates, parts=columns // units)
    sums = scratch("gates", gates.dtype, blocks.split.most_rows, columns // units, tile.width)
    cell_shape = slices[0].result.shape

    def each_panel(e: Emitter, share: Share, panel: Size, multiply: Multiply) -> None:
        first = panel * tile.width

        def cell(row: Size, within: Sequence[Size]) -> Iterator[tuple[Load, Expr]]:
            def kept(gate: Size) -> Formula:
                return Formula(gates.dtype, cell_shape, lambda i: sums[row, gate, i[-1] - first])

            known = {x.result: kept(x.attrs["starts"][-1] // units) for x in slices}
            formulas, lead = compose(kernel.body, params | known), blocks.index(share, row, 0)[:-1]
            for result, output in kernel.outputs.items():
                for k, state in enumerate(cell_states(result)):
                    for j in within:
                        address = sizes.ravel((*lead, k * units + first + j), result.shape)
                        yield output[address], formulas[state][(*lead, first + j)]

        with e.loop(sizes.minimum(share.rows, _FETCHED_ROWS)) as row:
            for store in cell(row, tile.lines()):
                prefetch_epilogue(e, store, first)
        with e.loop(columns // units) as gate:
            multiply(gate * blocks.split.panels + panel, lambda i, j, _: sums[i, gate, j])
        with e.loop(share.rows) as row:
            e.store_all(cell(row, tile.columns()))

    blocks.add_stage(each_panel, sums)
    return True

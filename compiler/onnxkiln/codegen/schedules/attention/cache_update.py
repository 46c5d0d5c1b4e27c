"""Writes new rows into a cache. The old ones are copied only if the result has other memory."""

from __future__ import annotations

from onnxkiln_passes.ir import primitives, sizes
from onnxkiln_passes.ir.expr import apply
from onnxkiln_passes.ir.sizes import Size

from ...emit.emitter import Emitter
from ...plan import Plan, Stage
from ..loops import fill

_ROWS_A_TASK = 64


def cache_update(plan: Plan) -> bool:
    kernel = plan.kernel
    if [node.op for node in kernel.body.nodes] != [primitives.write_rows]:
        return False
    (node,) = kernel.body.nodes
    old, rows, starts, counts = kernel.operands(node)
    with plan.copying(node.operands[0], kernel.result):
        fill(plan, kernel.output, primitives.kept_rows(old, starts, **node.attrs))
    batch, heads, length, size = rows.shape
    extents = (batch, heads, sizes.ceil_divide(length, _ROWS_A_TASK))
    lanes = plan.target.lanes(rows.dtype.itemsize)

    def body(e: Emitter, task: Size) -> None:
        entry, head, block = map(e.index, sizes.unravel(task, extents), extents)
        start, count = (e.read_index(apply("max", x[entry, 0, 0, 0], 0)) for x in (starts, counts))
        first = block * _ROWS_A_TASK
        end = sizes.minimum(sizes.minimum(count, length), kernel.result.shape[2] - start)
        with e.loop(sizes.clamp(end - first, 0, _ROWS_A_TASK)) as offset:
            row = first + offset

            def write(d: Size) -> None:
                place = sizes.ravel((entry, head, start + row, d), kernel.result.shape)
                e.store(kernel.output[place], rows[entry, head, row, d])

            e.vectors(size, [lanes], write)

    plan.stages.append(Stage(sizes.product(extents), sizes.product(rows.shape) // 4, body))
    return True

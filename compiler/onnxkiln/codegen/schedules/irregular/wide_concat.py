"""A concat of very many parts, as one loop over a table of them, so that its code stays short."""

from __future__ import annotations

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.dtypes import I64
from onnxkiln_passes.ir.expr import Buffer, const
from onnxkiln_passes.ir.kinds import is_wide_concat
from onnxkiln_passes.ir.sizes import Size

from ... import tir
from ...emit.emitter import Emitter
from ...plan import Plan, Stage
from ..loops import fill

_PARTS_A_TASK, _ROWS_A_TASK = 32, 64
_CYCLES_A_COPY = 4


def wide_concat(plan: Plan) -> bool:
    kernel = plan.kernel
    if not is_wide_concat(node := kernel.body.nodes[-1]):
        return False
    parts, axis, dtype = node.operands, node.attrs["axis"], node.result.dtype
    # The buffer and position at which each part starts. Literals are in no memory until put there.
    starts = {x: (buffer, 0) for x, buffer in kernel.inputs.items()}
    numbers = [x for x in parts if x not in starts and x.count == 1]
    held = plan.temporary(dtype, len(numbers))
    starts |= {x: (held, k) for k, x in enumerate(numbers)}
    for x in (x for x in parts if x not in starts):
        starts[x] = plan.temporary(dtype, x.count), 0
        fill(plan, starts[x][0], kernel.formulas[x])
    rows, row = (sizes.product(s) for s in (node.result.shape[:axis], node.result.shape[axis:]))
    addresses, edges = plan.temporary(I64, len(parts)), plan.temporary(I64, len(parts) + 1)

    def tabulate(e: Emitter, _: Size) -> None:
        for k, x in enumerate(numbers):
            e.store(held[k], kernel.formulas[x][(0,) * x.rank])
        edge = const(0, I64)
        e.store(edges[0], edge)
        for k, x in enumerate(parts):
            buffer, position = starts[x]
            address = tir.address_of(e.arrays[buffer], position)
            e.store(addresses[k], const(e.name_index(address, None), I64))
            edge = e.let(edge + const(sizes.product(x.shape[axis:]), I64))
            e.store(edges[k + 1], edge)

    def copy(e: Emitter, task: Size) -> None:
        band, group = map(e.index, sizes.unravel(task, tasks), tasks)
        top, first = band * _ROWS_A_TASK, group * _PARTS_A_TASK
        with e.loop(sizes.minimum(_PARTS_A_TASK, len(parts) - first)) as k:
            start = e.read_index(edges[first + k])
            width = e.read_index(edges[first + k + 1] - edges[first + k])
            part = Buffer("part", dtype, (rows, width))
            e.attach(part, e.lower(addresses[first + k]))
            with e.loop(sizes.minimum(_ROWS_A_TASK, rows - top)) as r:
                e.vectors(
                    width,
                    [plan.target.lanes(dtype.itemsize)],
                    lambda i: e.store(kernel.output[(top + r) * row + start + i], part[top + r, i]),
                )

    tasks = sizes.ceil_divide(rows, _ROWS_A_TASK), sizes.ceil_divide(len(parts), _PARTS_A_TASK)
    cycles = rows * (_CYCLES_A_COPY * len(parts) + row // 4)
    plan.stages += [Stage(1, len(parts), tabulate), Stage(sizes.product(tasks), cycles, copy)]
    return True

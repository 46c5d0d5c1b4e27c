"""Hand-written loops for the primitives that have no formula."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnxkiln_passes.ir import irregular as ops
from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.dtypes import I64
from onnxkiln_passes.ir.expr import Formula, apply, const, lookup
from onnxkiln_passes.ir.op import Op
from onnxkiln_passes.ir.primitives import common_shape
from onnxkiln_passes.ir.sizes import Size

from ...emit.emitter import Emitter
from ...plan import Plan, Stage
from ..loops import fill
from .sorting import sort
from .suppression import suppress

_COLUMNS_A_TASK = 256


def irregular(plan: Plan) -> bool:
    node = plan.kernel.body.nodes[-1]
    if schedule := _SCHEDULES.get(node.op):
        schedule(plan, *plan.kernel.operands(node), **node.attrs)
    return schedule is not None


def _scatter(
    plan: Plan, x: Formula, updates: Formula, *indices: Formula, axis: int, combine: str | None
) -> None:
    out = plan.kernel.output
    with plan.copying(plan.kernel.body.nodes[-1].operands[0], plan.kernel.result):
        fill(plan, out, x)
    picks, trailing = common_shape(*(i.shape for i in indices)), x.shape[axis + len(indices) :]
    row, lanes = sizes.product(trailing), plan.target.lanes(x.dtype.itemsize)

    def body(e: Emitter, task: Size) -> None:
        lead = sizes.unravel(task, x.shape[:axis])
        with e.loops(picks) as pick:
            found = [e.index(lookup(i[pick], n, site=0)) for i, n in zip(indices, x.shape[axis:])]

            def write(k: Size) -> None:
                rest = sizes.unravel(k, trailing)
                place, new = (
                    out[sizes.ravel((*lead, *found, *rest), x.shape)],
                    updates[(*lead, *pick, *rest)],
                )
                e.store(place, apply(combine, place, new) if combine else new)

            e.vectors(row, [lanes], write)

    plan.stages.append(Stage(sizes.product(x.shape[:axis]), sizes.product(updates.shape), body))


def _cumulate(plan: Plan, x: Formula, *, combine: str, axis: int) -> None:
    out, length, row = plan.kernel.output, x.shape[axis], sizes.product(x.shape[axis + 1 :])
    extents = (sizes.product(x.shape[:axis]), sizes.ceil_divide(row, _COLUMNS_A_TASK))
    lanes = plan.target.lanes(x.dtype.itemsize)

    def body(e: Emitter, task: Size) -> None:
        lead, piece = map(e.index, sizes.unravel(task, extents), extents)
        first = piece * _COLUMNS_A_TASK
        count = sizes.minimum(_COLUMNS_A_TASK, row - first)
        running = e.local(x.dtype, _COLUMNS_A_TASK if row != 1 else 1)

        def step(position: Size, k: Size, starts: bool) -> None:
            at = (lead * length + position) * row + first + k
            element = x[sizes.unravel(at, x.shape)]
            e.store(running[k], element if starts else apply(combine, running[k], element))
            e.store(out[at], running[k])

        e.vectors(count, [lanes], lambda k: step(0, k, True))
        with e.loop(length - 1) as before:
            e.vectors(count, [lanes], lambda k: step(before + 1, k, False))

    plan.stages.append(Stage(sizes.product(extents), 2 * sizes.product(x.shape), body))


def _nonzero(plan: Plan, x: Formula, *, count: Size) -> None:
    def body(e: Emitter, _: Size) -> None:
        found = e.local(I64, 1)[0]
        e.store(found, const(0, I64))
        with e.loop(x.shape[0]) as position:
            # Storing whether or not it is true spares a branch that cannot be predicted.
            at = e.read_index(found)
            e.choose(
                [count - 1 - at], lambda: e.store(plan.kernel.output[at], const(position, I64))
            )
            e.store(found, found + x[(position,)].astype(I64))

    plan.stages.append(Stage(1, x.shape[0], body))


_SCHEDULES: dict[Op, Callable[..., Any]] = {
    ops.scatter: _scatter,
    ops.cumulate: _cumulate,
    ops.nonzero: _nonzero,
    ops.sort: sort,
    ops.suppress: suppress,
}

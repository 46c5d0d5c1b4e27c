"""The primitives that have no formula, where they have work enough for many threads."""

from __future__ import annotations

from collections.abc import Callable

from onnxkiln_passes.ir import irregular as ops
from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.dtypes import I32, I64
from onnxkiln_passes.ir.expr import Expr, Formula, apply, const, lookup, reduce
from onnxkiln_passes.ir.op import FormulaOp, Op
from onnxkiln_passes.ir.primitives import common_shape
from onnxkiln_passes.ir.sizes import Shape, Size

from ...emit.typical_sizes import guess
from ..emitter import DeviceEmitter
from ..limits import THREADS, WARP, Unfit
from ..plan import GpuPlan, Grid
from .elements import fill, for_each
from .rows import TEAM_SIZES, Team

_LONGEST_SERIAL = 1024


def irregular(plan: GpuPlan) -> bool:
    node = plan.kernel.body.nodes[-1]
    if isinstance(node.op, FormulaOp):
        return False
    if node.op not in _SCHEDULES:
        raise Unfit(f"{node.op} is serial")
    _SCHEDULES[node.op](plan, *plan.kernel.operands(node), **node.attrs)
    return True


def _scatter(
    plan: GpuPlan, x: Formula, updates: Formula, *indices: Formula, axis: int, combine: str | None
) -> None:
    """Indices may repeat, so one thread applies in order all that can reach its elements."""
    picks, leading = common_shape(*(i.shape for i in indices)), x.shape[:axis]
    lines = (*leading, *x.shape[axis + len(indices) :])
    short = sizes.at_most(sizes.product(picks), _LONGEST_SERIAL)
    if not short and guess(sizes.product(lines)) < WARP:
        raise Unfit("a long scatter is serial")

    def body(e: DeviceEmitter, index: Shape) -> None:
        lead, rest = index[:axis], index[axis:]
        with e.loops(picks) as pick:
            found = [e.index(lookup(i[pick], n)) for i, n in zip(indices, x.shape[axis:])]
            place = plan.kernel.output[sizes.ravel((*lead, *found, *rest), x.shape)]
            new = updates[(*lead, *pick, *rest)]
            e.store(place, apply(combine, place, new) if combine else new)

    fill(plan, x)
    for_each(plan, lines, body)


def _cumulate(plan: GpuPlan, x: Formula, *, combine: str, axis: int) -> None:
    """Each member of a team takes a stretch of a line, and starts from the totals before it."""
    length, lines = x.shape[axis], (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    count = sizes.product(lines)
    serial = sizes.at_most(length, WARP) or guess(count) >= _LONGEST_SERIAL
    size = plan.knob("team", 1 if serial else 64, TEAM_SIZES)
    stretch = sizes.ceil_divide(length, size)

    def body(e: DeviceEmitter, block: Size, thread: Size) -> None:
        team = Team.of(e, block, thread, count, size)
        line, first = sizes.unravel(team.row, lines), team.member * stretch
        steps, total = sizes.minimum(stretch, length - first), e.accumulator(combine, x.dtype)

        def sweep(stores: bool) -> None:
            with e.loop(steps) as step:
                index = (*line[:axis], e.index(first + step, length), *line[axis + 1 :])
                e.accumulate(total, x[index], combine)
                if stores:
                    e.store(plan.kernel.output[sizes.ravel(index, x.shape)], total)

        if size > 1:
            totals, start = e.shared(x.dtype, THREADS // size, size), e.let(total)
            sweep(stores=False)
            e.store(totals[team.number, team.member], total)
            e.barrier()
            e.store(total, start)
            with e.loop(team.member) as other:
                e.accumulate(total, totals[team.number, other], combine)
        e.choose([team.margin], lambda: sweep(stores=True))

    plan.grids.append(Grid(Team.blocks(count, size), body))


def _sort(plan: GpuPlan, x: Formula, *, count: Size, descending: bool) -> None:
    """Each element counts those that come before it."""
    *leading, length = x.shape
    if not sizes.at_most(length, _LONGEST_SERIAL):
        raise Unfit("a long sort")

    def precedes(a: Expr, b: Expr) -> Expr:
        low, high = (b, a) if descending else (a, b)
        return ~(high <= low) & ~apply("isnan", low) if a.dtype.is_float else low < high

    def body(e: DeviceEmitter, index: Shape) -> None:
        own, position = e.let(x[index]), const(index[-1], I64)

        def is_before(r: Shape) -> Expr:
            other, earlier = x[(*index[:-1], *r)], const(r[0], I64) < position
            return (precedes(other, own) | (~precedes(own, other) & earlier)).astype(I32)

        rank = e.read_index(reduce("add", [length], (), is_before))
        place = plan.kernel.output[sizes.ravel(index[:-1], leading) * count + rank]
        e.choose([count - 1 - rank], lambda: e.store(place, position))

    for_each(plan, x.shape, body)


_SCHEDULES: dict[Op, Callable[..., None]] = {
    ops.scatter: _scatter,
    ops.cumulate: _cumulate,
    ops.sort: _sort,
}

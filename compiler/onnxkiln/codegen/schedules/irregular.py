"""Hand-written loops for the primitives that have no formula."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnxkiln_passes.ir import irregular as ops
from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.dtypes import BOOL, I64
from onnxkiln_passes.ir.expr import Buffer, Expr, Formula, Load, apply, const, lookup
from onnxkiln_passes.ir.op import Op
from onnxkiln_passes.ir.primitives import common_shape
from onnxkiln_passes.ir.sizes import Size

from ..emitter import Emitter
from ..plan import Plan, Stage, scratch
from .loops import fill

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
    fill(plan, out, x)
    picks, trailing = common_shape(*(i.shape for i in indices)), x.shape[axis + len(indices) :]
    row, lanes = sizes.product(trailing), plan.target.lanes(x.dtype.itemsize)

    def body(e: Emitter, task: Size) -> None:
        lead = sizes.unravel(task, x.shape[:axis])
        with e.loops(picks) as pick:
            found = [e.index(lookup(i[pick], n), None) for i, n in zip(indices, x.shape[axis:])]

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


def _sort(plan: Plan, x: Formula, *, count: Size, descending: bool) -> None:
    """Keeps the best `count` so far in a heap whose root is the worst, then empties the heap."""
    *leading, length = x.shape
    keys, places = scratch("keys", x.dtype, count), scratch("places", I64, count)

    def body(e: Emitter, task: Size) -> None:
        row = sizes.unravel(task, leading)
        heap = _Heap(e, keys, places, descending)
        with e.loop(count) as k:
            last = count - 1 - k
            heap.sink(last, count, x[(*row, last)], const(last, I64))
        with e.loop(length - count) as k:
            key = e.let(x[(*row, count + k)])
            with e.when(heap.precedes(key, keys[0])):
                heap.sink(0, count, key, const(count + k, I64))
        with e.loop(count) as k:
            last = count - 1 - k
            e.store(plan.kernel.output[task * count + last], places[0])
            heap.sink(0, last, keys[last], places[last])

    rows = sizes.product(leading)
    plan.stages.append(Stage(rows, rows * (2 * length + 200 * count), body, [keys, places]))


class _Heap:
    def __init__(self, e: Emitter, keys: Buffer, places: Buffer, descending: bool) -> None:
        self.e, self.keys, self.places, self.descending = e, keys, places, descending

    def precedes(self, a: Expr, b: Expr) -> Expr:
        low, high = (b, a) if self.descending else (a, b)
        return ~(high <= low) & ~apply("isnan", low) if a.dtype.is_float else low < high

    def _follows(self, a: tuple[Expr, Expr], b: tuple[Expr, Expr]) -> Expr:
        return self.precedes(b[0], a[0]) | (~self.precedes(a[0], b[0]) & (b[1] < a[1]))

    def _entry(self, position: Size) -> tuple[Load, Load]:
        return self.keys[position], self.places[position]

    def _put(self, position: Size, entry: tuple[Expr, Expr]) -> None:
        for place, value in zip(self._entry(position), entry):
            self.e.store(place, value)

    def sink(self, start: Size, end: Size, key: Expr, place: Expr) -> None:
        """Puts an entry at `start`, or below it, in the heap that ends at `end`."""
        e = self.e
        entry = e.let(key), e.let(place)
        hole, sinking = e.local(I64, 1)[0], e.local(BOOL, 1)[0]
        e.store(hole, const(start, I64))
        e.store(sinking, const(True, BOOL))
        with e.repeat_while(sinking):
            at = e.read_index(hole)
            e.store(sinking, const(False, BOOL))
            with e.when(const(2 * at + 1, I64) < const(end, I64)):
                left, right = 2 * at + 1, sizes.minimum(2 * at + 2, end - 1)
                later = self._follows(self._entry(right), self._entry(left))
                child = e.read_index(apply("select", later, const(right, I64), const(left, I64)))
                with e.when(self._follows(self._entry(child), entry)):
                    self._put(at, self._entry(child))
                    e.store(hole, const(child, I64))
                    e.store(sinking, const(True, BOOL))
        self._put(e.read_index(hole), entry)


_SCHEDULES: dict[Op, Callable[..., Any]] = {
    ops.scatter: _scatter,
    ops.cumulate: _cumulate,
    ops.nonzero: _nonzero,
    ops.sort: _sort,
}

"""The default schedule: any formula as vectorised loops, split over the threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.expr import Buffer, Expr, Formula, Load, Reduce, grid
from onnxkiln_passes.ir.sizes import Counter, Size
from onnxkiln_passes.ir.term import substitute, walk

from ..emitter import Emitter
from ..kernel import flat
from ..lanes import coalesce, cost, counters_in, guess, is_dense, loads_in
from ..plan import Plan, Stage
from ..reductions import dense_counter

_TASK_COST = 8192  # Scalar operations in a task: enough to hide the cost of finding its indices.


def loops(plan: Plan) -> bool:
    fill(plan, plan.kernel.output, plan.kernel.formulas[plan.kernel.result])
    return True


def materialize(plan: Plan, source: Formula) -> Formula:
    """Adds a stage that computes `source` into a temporary, and gives that."""
    buffer = plan.temporary(source.dtype, sizes.product(source.shape))
    fill(plan, buffer, source)
    return flat(buffer, source.shape)


def fill(plan: Plan, buffer: Buffer, source: Formula) -> None:
    if 0 in source.shape:
        return
    index = grid(source.shape)
    pair = buffer[sizes.ravel(index, source.shape)], source.element(index)
    counters, (place, value) = coalesce(counters_in(index), pair)
    plan.stages.append(
        _Nest.of(counters, place, value, plan.target.lanes(value.dtype.itemsize)).stage()
    )


@dataclass
class _Nest:
    counters: list[Counter]  # Outermost first.
    splittable: int  # How many of them may be split over tasks.
    along: Counter | None  # The one that runs along vectors.
    place: Load
    value: Expr
    lanes: int

    @staticmethod
    def of(counters: Sequence[Counter], place: Load, value: Expr, lanes: int) -> _Nest:
        """A reduction that several elements share, as in a norm, is computed outside their loops."""
        shared = {s for term in walk(value) if isinstance(term, Reduce) for s in term.free}
        normalizes = any(isinstance(term, Reduce) for term in walk(value))
        outer = [c for c in counters if c in shared or not normalizes]
        inner = [c for c in counters if c not in outer]
        along = _best_counter(counters, place, value, lanes)
        for group in (outer, inner):
            group.sort(key=lambda counter: counter is along)
        return _Nest([*outer, *inner], len(outer), along, place, value, lanes)

    def _cost_within(self, depth: int) -> Size:
        """Of one turn of loop `depth`."""
        inner = sizes.product(counter.extent for counter in self.counters[depth + 1 :])
        if self.splittable < len(self.counters):
            return inner * (4 * guess(cost(self.value)) // max(1, guess(self._row())) + 8)
        return inner * (cost(self.value) + 2)

    def _row(self) -> Size:
        return sizes.product(counter.extent for counter in self.counters[self.splittable :])

    def stage(self) -> Stage:
        cycles = self._cost_within(-1) // (2 * self.lanes if self.along else 2)
        if not self.splittable:
            return Stage(1, cycles, lambda e, _: self._emit(e, 0, self.place, self.value))
        depth = self.splittable - 1
        while depth and guess(self._cost_within(depth - 1)) <= _TASK_COST:
            depth -= 1
        *outer, split = self.counters[: depth + 1]
        unit = self._widths()[0] if split is self.along else 1
        chunk = unit * max(1, _TASK_COST // max(1, unit * guess(self._cost_within(depth))))
        extents = [*(counter.extent for counter in outer), sizes.ceil_divide(split.extent, chunk)]

        def body(e: Emitter, task: Size) -> None:
            *index, piece = map(e.index, sizes.unravel(task, extents), extents)
            place, value = substitute((self.place, self.value), dict(zip(outer, index)))
            self._emit(e, depth, place, value, piece * chunk, chunk)

        return Stage(sizes.product(extents), cycles, body)

    def _widths(self) -> tuple[int, ...]:
        """Several registers at a time where that shares loop overhead or hides a sum's latency."""
        assert self.along
        reduces = any(isinstance(t, Reduce) and self.along in t.free for t in walk(self.value))
        wide = 4 * self.lanes
        extent = self.along.extent
        if reduces or (self.value.dtype.itemsize == 1 and extent % wide == 0):
            return (wide, self.lanes)
        return (self.lanes,)

    def _emit(
        self,
        e: Emitter,
        depth: int,
        place: Load,
        value: Expr,
        start: Size = 0,
        chunk: int | None = None,
    ) -> None:
        if depth == len(self.counters):
            e.store(place, value)
            return
        counter = self.counters[depth]
        e.hoist(value, self.counters[depth:])

        def inner(position: Size) -> None:
            self._emit(e, depth + 1, *substitute((place, value), {counter: position}))

        if counter is self.along:
            _vector_chunk(e, counter.extent, start, chunk, self._widths(), inner)
        elif chunk is None or sizes.at_most(counter.extent, chunk):
            with e.loop(counter.extent) as position:
                inner(position)
        else:
            with e.loop(1 if chunk == 1 else sizes.minimum(chunk, counter.extent - start)) as step:
                inner(e.index(start + step, counter.extent))


def _vector_chunk(
    e: Emitter,
    extent: Size,
    start: Size,
    chunk: int | None,
    widths: Sequence[int],
    body: Callable[[Size], None],
) -> None:
    """The vectors of one chunk of an axis. The last chunk also takes what is left over."""
    if chunk is None or sizes.at_most(extent, chunk):
        e.vectors(extent, widths, body)
        return
    width = widths[0]
    whole, first = extent // width, start // width
    with e.loop(sizes.minimum(chunk // width, whole - first)) as step:
        e.vectors(width, widths, lambda k: body(e.index(first + step, whole) * width + k))
    if (rest := extent % width) != 0:
        e.choose(
            [start + chunk - extent],
            lambda: e.vectors(rest, widths[-1:], lambda k: body(whole * width + k)),
        )


def _best_counter(
    counters: Sequence[Counter], place: Load, value: Expr, lanes: int
) -> Counter | None:
    """The counter to vectorise along, or None to leave the lanes to the reductions inside."""
    reductions = [term for term in walk(value) if isinstance(term, Reduce)]
    direct = [
        place,
        *(t for t in walk(value, lambda t: not isinstance(t, Reduce)) if isinstance(t, Load)),
    ]

    def price(loads: Sequence[Load], along: Counter | None) -> float:
        width = min(lanes, max(1, guess(along.extent))) if along else 1
        scattered = sum(along is not None and not is_dense(load, along) for load in loads)
        return (len(loads) + 2) / width + scattered * 1.2

    def total(along: Counter | None) -> float:
        result = price(direct, along) + (
            guess(cost(value)) / 4 if not along and not reductions else 0
        )
        for term in reductions:
            repeats = [counter.extent for counter in counters if counter not in term.free]
            steps = guess(sizes.product(term.extents)) / max(1, guess(sizes.product(repeats)))
            loads = list(loads_in(term.body))
            if along in term.free:
                result += steps * price(loads, along)
            else:
                merged, body = coalesce(term.counters, term.body)
                result += steps * price(list(loads_in(body)), dense_counter(merged, body))
                result += 4 / max(1, guess(sizes.product(repeats)))
        return result

    return min([*reversed(counters), None], key=total)

"""Long reductions that one task a result would do badly: few of them, or across rows.

A first stage reduces blocks of a fixed length, so the result does not depend on the threads.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.expr import Expr, Load, Reduce, When, when
from onnxkiln_passes.ir.sizes import Counter, Size
from onnxkiln_passes.ir.term import Term, replace, substitute, walk

from ...emit.formulas import formulas_in, reductions_in
from ...emit.typical_sizes import guess
from ...plan import Plan
from .nest import add_nest

_BLOCK_ELEMENTS, _BLOCK_ROWS = 8192, 64  # A block has at least as many of each.
_MANY_ROWS = 256
_FEW_RESULTS, _LONG_ROW = 8, 65536


def with_partial_results(plan: Plan, counters: Sequence[Counter], value: Expr) -> Expr:
    """Adds the stages that such reductions need, and gives `value` in terms of their results."""
    finished: set[Reduce] = set()
    while True:
        splits = (_Split.of(t, counters) for t in _unguarded(value) if t not in finished)
        if not (split := next(filter(None, splits), None)):
            return _repeats_along(value, counters[-1:])
        total = split.add_blocks(plan)
        finished.add(total)
        if len(split.kept) == len(counters):
            value = _swapped(value, split.term, total)
            continue
        statistic = _statistic(value, split)
        axes = [*split.kept, *split.repeats]
        table = _table(plan, statistic, axes)
        add_nest(plan, axes, table, _swapped(statistic, split.term, total))
        value = _swapped(value, statistic, table)


@dataclass(frozen=True)
class _Split:
    term: Reduce
    kept: list[Counter]
    long: Counter
    order: list[Counter]  # All the counters, as the input lies in memory.
    width: Size  # How many elements lie between two steps of `long`.

    @staticmethod
    def of(term: Reduce, counters: Sequence[Counter]) -> _Split | None:
        kept = [counter for counter in counters if counter in term.free]
        long = max(term.counters, key=lambda c: (not isinstance(c.extent, int), guess(c.extent)))
        loads = [x for x in formulas_in(term.body) if isinstance(x, Load) and long in x.free]
        if not loads or not _counters_of(term) <= set(kept):
            return None
        source = max(loads, key=lambda load: guess(load.buffer.shape[0]))
        every = [*kept, *term.counters]
        strides = {c: s for c in every if (s := sizes.stride_of(source.address, c)) is not None}
        # Where elements are read many times, the partial results could outgrow the input.
        rereads = guess(_count(every)) > 2 * guess(source.buffer.shape[0])
        if len(strides) < len(every) or rereads:
            return None
        order = sorted(every, key=lambda c: -(guess(strides[c]) or math.inf))
        width = _count(order[order.index(long) + 1 :])
        if width != 1:
            worthwhile = not sizes.at_most(long.extent, _MANY_ROWS - 1)
        elif isinstance(long.extent, int):
            worthwhile = long.extent >= _LONG_ROW
        else:
            worthwhile = sizes.at_most(_count(kept), _FEW_RESULTS)
        return _Split(term, kept, long, order, width) if worthwhile else None

    @property
    def repeats(self) -> list[Counter]:
        """An axis along which to repeat each result, so that rows of short groups are vectors."""
        last = self.order[-1]
        grouped = last in self.term.counters and last is not self.long
        return [_repeat(last)] if grouped and isinstance(last.extent, int) else []

    def add_blocks(self, plan: Plan) -> Reduce:
        """Adds the stage that reduces each block, and gives the reduction of its results."""
        long, combine = self.long, self.term.combine
        body = _repeats_along(self.term.body, self.order[-1:])
        length = max(_BLOCK_ROWS, _BLOCK_ELEMENTS // max(1, guess(self.width)))
        whole, rest = long.extent // length, long.extent % length
        block = Counter(f"{long.name}#", whole + (rest != 0))

        def steps(start: Size, count: Size) -> Expr:
            step = Counter(long.name, count)
            return Reduce(combine, (step,), substitute(body, {long: start + step.size}))

        last = steps(whole * length, rest)
        value = when([whole - 1 - block.size], steps(block.size * length, length), last)
        axes = [block if counter is long else counter for counter in self.order]
        partial = _table(plan, value, axes)
        add_nest(plan, axes, partial, value)
        return Reduce(combine, tuple(c for c in axes if c not in self.kept), partial)


def _count(counters: Sequence[Counter]) -> Size:
    return sizes.product(counter.extent for counter in counters)


def _counters_of(term: Term) -> set[Counter]:
    return {s for s in term.free if isinstance(s, Counter) and s is not _repeat(s)}


def _repeat(counter: Counter) -> Counter:
    """Any value of this counter picks the same number from a table."""
    return Counter("repeat", counter.extent)


def _repeats_along(value: Expr, innermost: Sequence[Counter]) -> Expr:
    repeats = [s for s in value.free if isinstance(s, Counter) and s is _repeat(s)]
    fitting = {_repeat(counter): counter.size for counter in innermost}
    result: Expr = substitute(value, {s: fitting.get(s, 0) for s in repeats})
    return result


def _table(plan: Plan, like: Expr, axes: Sequence[Counter]) -> Load:
    position = sizes.ravel([axis.size for axis in axes], [axis.extent for axis in axes])
    return plan.temporary(like.dtype, _count(axes))[position]


def _swapped(value: Expr, old: Expr, new: Expr) -> Expr:
    result: Expr = replace(value, {old: new}, lambda term: isinstance(term, Expr))
    return result


def _unguarded(value: Expr) -> list[Reduce]:
    reached = set(walk(value, lambda term: not isinstance(term, When)))
    return [term for term in reductions_in(value) if term in reached]


def _statistic(value: Expr, split: _Split) -> Expr:
    """The reduction with what follows it once for each result, such as a norm's square root."""

    def fits(term: Term) -> bool:
        return _counters_of(term) <= set(split.kept) and reductions_in(term) == [split.term]

    outside = walk(value, lambda term: not isinstance(term, When) and not fits(term))
    found = [term for term in outside if isinstance(term, Expr) and fits(term)]
    repeats = {s for t in found for s in t.free if isinstance(s, Counter)} - set(split.kept)
    return found[0] if len(found) == 1 and repeats <= set(split.repeats) else split.term

"""Sorts, and finds the first few of a row, with no branch that depends on a comparison."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.dtypes import BOOL, I32, I64, DType, named
from onnxkiln_passes.ir.expr import Buffer, Expr, Formula, Load, Reduce, apply, const
from onnxkiln_passes.ir.sizes import Counter, Size

from ...emit.emitter import Emitter
from ...emit.lanes import lanes_in
from ...emit.variables import as_long_as, variable
from ...plan import Plan, Stage, scratch

_RUN = 32  # Runs this long are sorted by counting, for each key, those that precede it.


def sort(plan: Plan, x: Formula, *, count: Size, descending: bool) -> None:
    """Collects elements that beat the worst so far, and sorts them whenever room runs out."""
    *leading, length = x.shape
    lanes = plan.target.lanes(x.dtype.itemsize)
    room = sizes.minimum(length, sizes.maximum(2 * count + lanes, _RUN))
    half = room + lanes  # A vector may be read past the last entry.
    keys, places = scratch("keys", _key_type(x.dtype), 2, half), scratch("places", I64, 2, half)

    def body(e: Emitter, task: Size) -> None:
        row = sizes.unravel(task, leading)

        def entry(at: Size) -> tuple[Expr, Expr]:
            key = sort_key(x[(*row, at)])
            return ~key if descending else key, const(at, I64)

        entries = _Entries(e, keys, places, lanes)
        e.vectors(room, [lanes], lambda k: entries.put(0, k, entry(k)))
        seen, filled, unsorted = variable(e, room), variable(e, room), e.local(BOOL, 1)[0]
        e.store(unsorted, const(True, BOOL))
        with e.repeat_while(unsorted):
            entries.sort(e.read_index(filled))
            e.store(unsorted, seen < const(length, I64))
            if room != length:
                e.store(filled, const(count, I64))
                entries.collect(entry, seen, length, filled, room)
        side, out = e.read_index(entries.side), plan.kernel.output
        e.vectors(count, [lanes], lambda k: e.store(out[task * count + k], places[side, k]))

    rows = sizes.product(leading)
    plan.stages.append(Stage(rows, rows * (length + 80 * room), body, [keys, places]))


def _key_type(dtype: DType) -> DType:
    return named(f"int{8 * dtype.itemsize}") if dtype.is_float else dtype


def sort_key(x: Expr) -> Expr:
    """An integer that orders as `x` does, with both zeros equal and NaN last."""
    if not x.dtype.is_float:
        return x
    bits = x.bitcast(_key_type(x.dtype))
    largest = bits.dtype.limits[1]
    signed = apply("select", bits < 0, -(bits & largest), bits)
    return apply("select", apply("isnan", x), largest, signed)


class _Entries:
    """Keys and their places. Each pass of a sort copies them from one side to the other."""

    def __init__(self, e: Emitter, keys: Buffer, places: Buffer, lanes: int) -> None:
        self.e, self.keys, self.places, self.lanes = e, keys, places, lanes
        self.side = variable(e, 0)

    def get(self, side: Size, at: Size) -> tuple[Load, Load]:
        return self.keys[side, at], self.places[side, at]

    def put(self, side: Size, at: Size, entry: tuple[Expr, Expr]) -> None:
        for place, value in zip(self.get(side, at), entry):
            self.e.store(place, value)

    def collect(
        self,
        entry: Callable[[Size], tuple[Expr, Expr]],
        seen: Load,
        length: Size,
        filled: Load,
        room: Size,
    ) -> None:
        """Appends the row's next entries that precede the last one, while there is room."""
        e, lanes, side = self.e, self.lanes, self.e.read_index(self.side)
        worst = e.let(self.keys[side, e.read_index(filled) - 1])
        with as_long_as(e, (seen < const(length, I64)) & (filled <= const(room - lanes, I64))):
            start = e.read_index(seen)
            ahead, _ = entry(e.index(sizes.minimum(start, length - lanes)) + lanes_in(lanes))
            with e.when(ahead < worst), e.loop(sizes.minimum(lanes, length - start)) as k:
                key, place = entry(start + k)
                self.put(side, e.read_index(filled), (key, place))
                e.store(filled, filled + (key < worst).astype(I64))
            e.store(seen, seen + lanes)

    def sort(self, count: Size) -> None:
        """Equal keys keep their order."""
        e = self.e
        self._each_run(count, _RUN, self._count_ranks)
        length = variable(e, _RUN)
        with as_long_as(e, length < const(count, I64)):
            run = e.read_index(length)
            self._each_run(count, 2 * run, partial(self._merge, run))
            e.store(length, length * 2)

    def _each_run(self, count: Size, run: Size, body: Callable[[Size, Size, Size], None]) -> None:
        e, side = self.e, self.e.read_index(self.side)
        with e.loop(sizes.ceil_divide(count, run)) as k:
            body(side, k * run, e.index(sizes.minimum(run, count - k * run)))
        e.store(self.side, 1 - self.side)

    def _count_ranks(self, side: Size, start: Size, count: Size) -> None:
        e, ranks, other = self.e, self.e.local(I32, _RUN), Counter("other", count)
        with e.loop(sizes.ceil_divide(count, self.lanes)) as step:
            own = step * self.lanes + lanes_in(self.lanes)
            key, rival = e.let(self.keys[side, start + own]), self.keys[side, start + other.size]
            earlier = const(other.size, I32) < const(own, I32)
            precedes = (rival < key) | (earlier & apply("equal", rival, key))
            e.store(ranks[own], Reduce("add", (other,), precedes.astype(I32)))
        with e.loop(count) as k:
            self.put(1 - side, start + e.read_index(ranks[k]), self.get(side, start + k))

    def _merge(self, run: Size, side: Size, start: Size, count: Size) -> None:
        e, middle = self.e, start + sizes.minimum(run, count)
        left, right = variable(e, start), variable(e, middle)
        with e.loop(count) as k:
            a, b = (self.keys[side, e.read_index(next_)] for next_ in (left, right))
            remains = right < const(start + count, I64)
            overtakes = e.let(remains & ((left >= const(middle, I64)) | (b < a)))
            taken = e.read_index(apply("select", overtakes, right, left))
            self.put(1 - side, start + k, self.get(side, taken))
            e.store(right, right + overtakes.astype(I64))
            e.store(left, left + (~overtakes).astype(I64))

"""Attention for a few queries, as in decoding, whose cost is that of reading the keys and values.

The heads of a group share each read. A task takes one part of the keys, and a second stage joins
the parts' softmaxes. Parts have a fixed length, so no result depends on the number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.dtypes import F32
from onnxkiln_passes.ir.expr import Apply, Expr, Load, Lookup, When, apply, const, reduce
from onnxkiln_passes.ir.graph import Node
from onnxkiln_passes.ir.sizes import Shape, Size
from onnxkiln_passes.ir.term import walk

from ...emit.approximations import exp_flushed
from ...emit.emitter import Emitter
from ...emit.intrinsics import multiply_add
from ...emit.lanes import lane_of, lanes_in
from ...emit.reductions import across_lanes
from ...plan import Plan, Stage, scratch
from ..matmul.products import has_dense_rows
from .problem import KEYS, LOWEST, VALUES, Attention

_PART = 128  # Keys.
_KEYS_IN_STEP = 4
_LINE = 16  # Floats in a cache line.
_ZERO = const(0, F32)


class Decoding(Attention):
    """Of the last `count` queries. It copies keys and values into `caches` as it reads them."""

    def __init__(self, plan: Plan, node: Node, count: Size) -> None:
        super().__init__(plan, node)
        self.count, self.lanes = count, plan.target.lanes()
        self.sources = {KEYS: self.k, VALUES: self.v}
        shares = self.heads and all(x.rank < 3 or x.shape[-3] == 1 for x in (self.k, self.v))
        self.groups, self.group = (self.heads[:-1], self.heads[-1]) if shares else (self.heads, 1)
        self.accumulators = 16 if plan.target.registers > 16 else 12
        fitting = range(1, self.accumulators // _KEYS_IN_STEP + 1)
        self.height = max(n for n in fitting if self.group % n == 0)  # Heads that go together.
        self.parts = sizes.ceil_divide(self.keys, _PART)
        rows = (sizes.product(self.heads), count, self.parts)
        self.part_sums = plan.temporary(F32, *rows, self.size)
        self.part_softmaxes = plan.temporary(F32, *rows, _LINE)  # The highest score, and the total.
        self.scaled = scratch("scaled", F32, self.height, self.depth)
        self.weights = scratch("weights", F32, self.height, _PART)
        self.row = scratch("row", F32, self.size)
        self.factors = scratch("factors", F32, self.parts)

    def add_stages(self) -> None:
        rows, width = sizes.product(self.heads) * self.count, self.depth + self.size
        tasks = sizes.product(self.groups) * self.parts * sizes.minimum(self.count, 1)
        reading = sizes.product(self.groups) * self.keys * width // 2
        cycles = reading + rows * self.keys * (width + 32) // self.lanes
        flops = 2 * rows * self.keys * width
        self.plan.stages += [
            Stage(tasks, cycles, self._attend_part, [self.scaled, self.weights], flops),
            Stage(
                rows, rows * (self.parts + 4) * self.size // 8, self._join, [self.row, self.factors]
            ),
        ]

    def _attend_part(self, e: Emitter, task: Size) -> None:
        extents = (*self.groups, self.parts)
        *group, part = map(e.index, sizes.unravel(task, extents), extents)
        start = part * _PART
        length = e.index(sizes.minimum(_PART, self.keys - start), _PART + 1)
        with e.loops([self.count, self.group // self.height]) as (number, turn):
            query = e.index(self.queries - self.count + number, self.queries)
            members = (turn * self.height + k for k in range(self.height))
            heads = [(*group, member)[: len(self.heads)] for member in members]
            places = [(sizes.ravel(head, self.heads), number, part) for head in heads]
            for k, head in enumerate(heads):
                e.vectors(
                    self.depth,
                    [self.lanes],
                    lambda d: e.store(self.scaled[k, d], self.q[(*head, query, d)]),
                )
            self._multiply_keys(e, heads[0], start, length)
            with e.loop(self.height) as row:
                head = (*group, turn * self.height + row)[: len(self.heads)]
                terms = self._softmax(e, row, (*head, query), start, length)
                for position, term in enumerate(terms):
                    place = (sizes.ravel(head, self.heads), number, part, position)
                    e.store(self.part_softmaxes[place], term)
            self._mix_values(e, heads[0], start, length, places)

    def _read(self, e: Emitter, operand: int, index: Shape) -> Expr:
        source = self.sources[operand]
        value = e.let(source[index])
        if operand in self.caches:
            e.store(self._cached(operand, index), value)
        return value

    def _cached(self, operand: int, index: Shape) -> Load:
        shape = self.sources[operand].shape
        own = [0 if size == 1 else i for i, size in zip(index[-len(shape) :], shape)]
        return self.caches[operand][sizes.ravel(own, shape)]

    def _prefetch(self, e: Emitter, operand: int, index: Shape) -> None:
        """A part's values are fetched while its keys are used, and then the next keys."""
        if load := _main_load(self.sources[operand][index]):
            e.prefetch(load.buffer, load.address)

    def _multiply_keys(self, e: Emitter, head: Shape, start: Size, length: Size) -> None:
        """Leaves the dot products in `weights`."""
        width = math.gcd(self.depth, self.lanes) if isinstance(self.depth, int) else 1
        if width < _KEYS_IN_STEP or not (has_dense_rows(self.k) or KEYS in self.caches):
            self._multiply_plainly(e, head, start, length)
            return
        steps, lane = width // _KEYS_IN_STEP, lanes_in(width)
        folded = e.local(F32, self.height, steps, width)
        with e.loop(sizes.ceil_divide(length, width)) as block:
            with e.loop(steps) as step:
                first = start + block * width + step * _KEYS_IN_STEP
                keys = [
                    e.index(sizes.minimum(first + k, self.keys - 1)) for k in range(_KEYS_IN_STEP)
                ]
                for k, dots in enumerate(self._dot_lanes(e, head, keys, width)):
                    e.store(folded[k, step, lane], _sums_of(e, dots, width, 1))
            for k in range(self.height):
                partial = [folded[k, step, lane] for step in range(steps)]
                place = self.weights[k, block * width + lane]
                e.store(place, _sums_of(e, partial, width, _KEYS_IN_STEP))

    def _dot_lanes(
        self, e: Emitter, head: Shape, keys: Sequence[Size], width: int
    ) -> list[list[Load]]:
        """For each head and key, a vector whose lanes add up to their dot product."""
        memory, lane = e.local(F32, self.height, len(keys), width), lanes_in(width)
        sums = [[memory[k, j, lane] for j in range(len(keys))] for k in range(self.height)]
        e.store_all((place, _ZERO) for row in sums for place in row)
        with e.loop(self.depth // width) as vector:
            d = vector * width + lane
            queries = [e.let(self.scaled[k, d]) for k in range(self.height)]
            for j, key in enumerate(keys):
                self._prefetch(e, VALUES, (*head, key, vector * width))
                element = self._read(e, KEYS, (*head, key, d))
                for row, query in zip(sums, queries):
                    e.store(row[j], multiply_add(query, element, row[j]))
        return sums

    def _multiply_plainly(self, e: Emitter, head: Shape, start: Size, length: Size) -> None:
        """Keys that are stored transposed run along the lanes."""

        def multiply(k: Size, t: Size) -> None:
            term = lambda d: self.scaled[(k, *d)] * self.k[(*head, start + t, *d)]
            e.store(self.weights[k, t], reduce("add", [self.depth], (), term))

        if KEYS in self.caches:
            with e.loop(length) as t:
                e.vectors(
                    self.depth, [self.lanes], lambda d: self._read(e, KEYS, (*head, start + t, d))
                )
        widths = [1] if has_dense_rows(self.k) else [4 * self.lanes, self.lanes]
        with e.loop(self.height) as k:
            e.vectors(length, widths, lambda t: multiply(k, t))

    def _softmax(
        self, e: Emitter, k: Size, row: Shape, start: Size, length: Size
    ) -> tuple[Expr, Expr]:
        """Turns a row of dot products into weights. Gives the highest score, and their total."""
        weights, lane = self.weights, lanes_in(self.lanes)

        def score(t: Size) -> None:
            masks = (mask[(*row, start + t)] for mask in self.masks)
            e.store(weights[k, t], self.score(weights[k, t], masks))

        e.vectors(length, [self.lanes], score)
        with e.loop(-length % self.lanes) as spare:
            e.store(weights[k, length + spare], const(-math.inf, F32))
        vectors = e.index(sizes.ceil_divide(length, self.lanes))
        peaks = reduce("max", [vectors], (), lambda i: weights[k, i[0] * self.lanes + lane])
        highest = e.let(apply("max", across_lanes(e, "max", peaks), LOWEST))
        total = e.local(F32, self.lanes)[lane]
        e.store(total, _ZERO)
        with e.loop(vectors) as vector:
            weight = weights[k, vector * self.lanes + lane]
            e.store(weight, exp_flushed(weight - highest))
            e.store(total, total + weight)
        return highest, across_lanes(e, "add", total)

    def _mix_values(
        self, e: Emitter, head: Shape, start: Size, length: Size, places: Sequence[Shape]
    ) -> None:
        most = min(8, 1 << (self.accumulators // self.height).bit_length() - 1)

        def mix(column: Size) -> None:
            lane = lane_of(column)
            width, first = (lane.width, column - lane.size) if lane else (1, column)
            memory = e.local(F32, self.height, width)
            sums = [memory[k, lanes_in(width)] for k in range(self.height)]
            e.store_all((place, _ZERO) for place in sums)
            with e.loop(length) as t:
                for d in range(0, width, _LINE):
                    self._prefetch(e, KEYS, (*head, start + t + _PART, first + d))
                value = self._read(e, VALUES, (*head, start + t, column))
                for k, place in enumerate(sums):
                    e.store(place, multiply_add(self.weights[k, t], value, place))
            for row, total in zip(places, sums):
                e.store(self.part_sums[(*row, column)], total)

        widths = [self.lanes * n for n in (8, 4, 2, 1) if n <= most]
        e.vectors(self.size, widths if isinstance(self.size, int) else widths[-3::2], mix)

    def _join(self, e: Emitter, task: Size) -> None:
        extents = (*self.heads, self.count)
        *head, number = map(e.index, sizes.unravel(task, extents), extents)
        row = (sizes.ravel(head, self.heads), number)

        def over_parts(combine: str, term: Callable[[Size], Expr]) -> Expr:
            return reduce(combine, [self.parts], (), lambda i: term(*i))

        def highest(part: Size) -> Expr:
            return self.part_softmaxes[(*row, part, 0)]

        peak = e.let(over_parts("max", highest))
        with e.loop(self.parts) as part:
            e.store(self.factors[part], exp_flushed(highest(part) - peak))
        total = e.let(
            over_parts("add", lambda i: self.factors[i] * self.part_softmaxes[(*row, i, 1)])
        )

        def mix(column: Size) -> None:
            mixed = over_parts("add", lambda i: self.factors[i] * self.part_sums[(*row, i, column)])
            e.store(self.row[column], mixed * (1 / total))

        e.vectors(self.size, [4 * self.lanes, self.lanes], mix)
        query = e.index(self.queries - self.count + number, self.queries)
        self.finish_row(e, tuple(head), query, total, self.row.__getitem__)


def _main_load(element: Expr) -> Load | None:
    """The load that most keys or values come from: of a cache that grows, that of the past."""
    match element:
        case Load() if not any(isinstance(term, Lookup) for term in walk(element)):
            return element
        case When(_, _, past):
            return _main_load(past)
        case Apply(name, _, operands):
            return _main_load(operands[name == "select"])
    return None


def _sums_of(e: Emitter, vectors: Sequence[Expr], width: int, block: int) -> Expr:
    """Folds vectors in pairs, so that neighbouring blocks of lanes hold their partial sums."""
    while len(vectors) > 1:
        low = [width + k - block if k & block else k for k in range(width)]
        pairs = zip(vectors[::2], vectors[1::2])
        vectors = [e.permute(x, low) + e.permute(x, [k + block for k in low]) for x in pairs]
        block *= 2
    return vectors[0]

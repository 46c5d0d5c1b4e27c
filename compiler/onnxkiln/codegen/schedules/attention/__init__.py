"""Attention in one pass over the keys, with a softmax that is corrected as it goes.

Queries run along the lanes. So keys and values are read where they lie, and the softmax needs no
sum across lanes. A few queries, as in decoding, take dot products instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import product

import numpy as np

from onnxkiln_passes.ir import composites, sizes
from onnxkiln_passes.ir.dtypes import F32, I64
from onnxkiln_passes.ir.expr import Buffer, Expr, Formula, Load, apply, at_least, const, reduce
from onnxkiln_passes.ir.graph import Node
from onnxkiln_passes.ir.sizes import Shape, Size

from ...emit.approximations import exp_flushed
from ...emit.emitter import Emitter
from ...emit.intrinsics import multiply_add, raw
from ...emit.transposition import copy_across
from ...emit.typical_sizes import guess
from ...plan import THREADS, Plan, Stage, scratch
from ..loops import materialize
from ..matmul.products import addressable
from ..matmul.tile import Operands, Rows, Tile
from .masked_keys import MaskedKeys

_LOWEST = float(np.finfo(np.float32).min)  # Not -inf, which a masked score could not be taken from.
_FEW_QUERIES, _MANY_QUERIES = 3, 256


def attention(plan: Plan) -> bool:
    anchors = plan.kernel.anchors
    if (
        not anchors
        or anchors[0].op is not composites.attention
        or anchors[0].result.dtype is not F32
    ):
        return False
    _Attention(plan, anchors[0]).add_stage()
    return True


class _Attention:
    def __init__(self, plan: Plan, node: Node) -> None:
        self.plan, self.attrs = plan, node.attrs
        self.finish: Callable[[Shape, Expr], tuple[Load, Expr]] = plan.kernel.finish
        q, k, v, *self.masks = plan.kernel.operands(node)[:6]
        self.q = Formula(F32, q.shape, lambda index: q[index] * node.attrs["scale"])
        # Keys and values that many blocks of queries read are worth laying side by side first.
        self.copies = plan.knob(
            "copy_keys", sizes.at_most(_MANY_QUERIES, self.q.shape[-2]), (False, True)
        )
        self.k, self.v = ((materialize if self.copies else addressable)(plan, x) for x in (k, v))
        *self.heads, self.queries, self.size = node.result.shape
        self.keys, self.depth = k.shape[-2:]
        self.tile = tile = Tile.choose(plan, F32, 2 * plan.target.lanes(), self.keys)
        self.block = tile.rows * plan.knob("key_tiles", 32, (8, 16, 20, 32, 48))
        self.buffers = self.block_of_queries, self.weights, self.sums, self.rows, self.line = (
            scratch("queries", F32, self.depth, tile.width),
            scratch("weights", F32, self.block, tile.width),
            scratch("sums", F32, self.size, tile.width),
            scratch("rows", F32, tile.width, self.size),
            scratch("line", F32, self.keys),
        )
        self.totals = scratch("totals", F32, tile.width)
        # A mask that differs from query to query is transposed to lie as the scores do.
        self.transposed_masks = {
            mask: scratch(f"mask{number}", mask.dtype, self.block, tile.width)
            for number, mask in enumerate(self.masks)
            if mask.rank > 1 and mask.shape[-2] != 1
        }

    def add_stage(self) -> None:
        # The layers around attention give each thread a run of rows. So does this, if it can.
        blocks = sizes.ceil_divide(self.queries, self.tile.width)
        images = self.heads[0] if self.heads else 1
        even = sizes.all_of([sizes.less(images, THREADS), sizes.equal(blocks % THREADS, 0)])
        runs = sizes.select(even, THREADS, 1)

        def body(e: Emitter, task: Size) -> None:
            run_count = e.index(runs)
            extents = (run_count, *self.heads, e.index(blocks // run_count))
            run, *head, block = map(e.index, sizes.unravel(task, extents), extents)
            first = e.index(run * extents[-1] + block) * self.tile.width
            self.emit_block(e, tuple(head), first)

        heads, depth = sizes.product(self.heads), self.depth + self.size
        cycles = heads * self.tile.cycles(self.queries, depth + 16, self.keys)
        flops = 2 * heads * self.queries * self.keys * depth
        self.plan.stages.append(Stage(heads * blocks, cycles, body, self.memory(), flops))

    def memory(self) -> list[Buffer]:
        return [*self.buffers, self.totals, *self.transposed_masks.values()]

    def emit_block(self, e: Emitter, head: Shape, first: Size) -> None:
        """Computes and stores one head's block of queries."""
        count = e.index(sizes.minimum(self.tile.width, self.queries - first))
        e.choose(
            at_least(self.queries - first, _FEW_QUERIES + 1),
            lambda: self._many(e, head, first),
            lambda: self._few(e, head, first, count),
        )
        with e.loop(count) as row:
            query = e.index(first + row, self.queries)
            self._settle_unweighted(e, head, row)

            def store(column: Size) -> None:
                e.store(*self.finish((*head, query, column), self.rows[row, column]))

            e.vectors(self.size, [self.tile.lanes], store)

    def _score(self, dot: Expr, masks: Iterable[Expr]) -> Expr:
        bias, keep, fill = masks
        return composites.attention_score(dot, bias, keep, fill, 1.0, self.attrs["softcap"])

    def _settle_unweighted(self, e: Emitter, head: Shape, row: Size) -> None:
        """A row whose weights all count as zero is zero, unless a value is not finite."""
        weighted = self.totals[row] > 0 if self.attrs["nan_to_zero"] else const(self.keys, I64) > 0

        def settle(column: Size) -> None:
            zeros = reduce("add", [self.keys], (), lambda t: self.v[(*head, *t, column)] * 0)
            e.store(self.rows[row, column], zeros)

        with e.when(~weighted):
            e.vectors(self.size, [self.tile.lanes], settle)

    def _few(self, e: Emitter, head: Shape, first: Size, count: Size) -> None:
        lanes, line = self.tile.lanes, self.line
        with e.loop(count) as row:
            query = first + row
            with e.loop(self.keys) as key:
                term = lambda d: self.q[(*head, query, *d)] * self.k[(*head, key, *d)]
                e.store(line[key], reduce("add", [self.depth], (), term))

            def score(t: Size) -> None:
                e.store(line[t], self._score(line[t], (x[(*head, query, t)] for x in self.masks)))

            e.vectors(self.keys, [lanes], score)
            highest = e.let(apply("max", reduce("max", [self.keys], (), line.__getitem__), _LOWEST))
            e.vectors(
                self.keys, [lanes], lambda t: e.store(line[t], exp_flushed(line[t] - highest))
            )
            total = e.let(reduce("add", [self.keys], (), line.__getitem__))
            e.store(self.totals[row], total)

            def mix(column: Size) -> None:
                mixed = reduce(
                    "add", [self.keys], (), lambda t: line[t] * self.v[(*head, *t, column)]
                )
                e.store(self.rows[row, column], mixed * (1 / total))

            e.vectors(self.size, [8 * lanes, 4 * lanes, lanes], mix)

    def _exponentiate(self, e: Emitter, count: Size, peak: Buffer, total: Buffer) -> None:
        def weigh(keys: Sequence[Size]) -> None:
            cells = [(self.weights[key, j], j) for key in keys for j in self.tile.columns()]
            e.store_all((place, exp_flushed(place - peak[j])) for place, j in cells)
            for place, j in cells:
                e.store(total[j], total[j] + place)

        with e.loop(count // 2) as pair:
            weigh([2 * pair, 2 * pair + 1])
        e.choose(at_least(count % 2, 1), lambda: weigh([count - 1]))

    def _many(self, e: Emitter, head: Shape, first: Size) -> None:
        tile = self.tile
        highest, total = (e.local(F32, tile.width) for _ in range(2))
        copy_across(
            e, tile.width, self.depth, tile.lanes,
            lambda row, d: self.q[(*head, self._query(first + row), d)],
            lambda row, d, value: e.store(self.block_of_queries[d, row], value),
        )  # fmt: skip
        hides = any(mask.rank and mask.shape[-1] != 1 for mask in self.masks)
        counts = self._masked_keys(head, first).passes(e, highest.__getitem__)
        for keys in counts if hides else [self.keys]:
            self._attend(e, head, first, keys, highest, total)
        for column in tile.columns():
            e.store(self.totals[column], total[column])
        copy_across(
            e, self.size, tile.width, tile.lanes,
            lambda feature, row: self.sums[feature, row] * (1 / total[row]),
            lambda feature, row, value: e.store(self.rows[row, feature], value),
        )  # fmt: skip

    def _query(self, number: Size) -> Size:
        """The last block repeats the last query."""
        return sizes.minimum(number, self.queries - 1)

    def _masked_keys(self, head: Shape, first: Size) -> MaskedKeys:
        def offset(i: Shape) -> Expr:
            index = (*head, self._query(first + i[0]), i[1])
            return self._score(const(0, F32), (mask[index] for mask in self.masks))

        def of_head(x: Formula) -> Formula:
            return Formula(F32, x.shape[-2:], lambda i: x[(*head, *i)])

        offsets = Formula(F32, (self.tile.width if self.transposed_masks else 1, self.keys), offset)
        queries = Formula.of(self.block_of_queries)
        return MaskedKeys(self.tile, offsets, queries, of_head(self.k), of_head(self.v))

    def _attend(
        self, e: Emitter, head: Shape, first: Size, keys: Size, highest: Buffer, total: Buffer
    ) -> None:
        """Leaves each query's weighted sum of the first `keys` values, and its softmax's terms."""
        tile, columns = self.tile, self.tile.columns()
        peak, decay = (e.local(F32, tile.width) for _ in range(2))
        for column in columns:
            e.store(highest[column], const(_LOWEST, F32))
            e.store(total[column], const(0, F32))
        e.vectors(
            self.size * tile.width, [tile.lanes], lambda k: e.store(self.sums[0, k], const(0, F32))
        )
        with e.loop(sizes.ceil_divide(keys, self.block)) as block:
            start = block * self.block
            count = e.index(sizes.minimum(self.block, keys - start), self.block + 1)

            def keep_scores(rows: Rows) -> None:
                for (key, dots), column in product(rows, columns):
                    masks = (
                        self.transposed_masks[x][key, column]
                        if x in self.transposed_masks
                        else x[(*head, 0, start + key)]
                        for x in self.masks
                    )
                    score = e.let(self._score(dots(column), masks))
                    e.store(self.weights[key, column], score)
                    e.store(peak[column], raw("max", score, peak[column]))

            def start_key(key: Size) -> Callable[[Shape], Expr]:
                """Keys and values are often far apart, where no hardware prefetcher follows."""
                rows_ahead = [] if self.copies else [(self.k, 2 * tile.rows), (self.v, 0)]
                for source, ahead in rows_ahead:
                    for d in range(0, min(guess(source.shape[-1]), 256), 16):
                        load = source[(*head, start + key + ahead, d)]
                        assert isinstance(load, Load)
                        e.prefetch(load.buffer, load.address)
                return lambda d: self.k[(*head, start + key, *d)]

            def add_values(rows: Rows) -> None:
                for (feature, mixed), column in product(rows, columns):
                    place = self.sums[feature, column]
                    e.store(place, multiply_add(place, decay[column], mixed(column)))

            for column in columns:
                e.store(peak[column], highest[column])
            scoring = Operands(
                (self.depth,),
                start_key,
                lambda d, column: self.block_of_queries[d[0], column],
            )
            for mask, transposed in self.transposed_masks.items():
                copy_across(
                    e, tile.width, count, tile.lanes,
                    lambda row, key: mask[(*head, self._query(first + row), start + key)],
                    lambda row, key, value: e.store(transposed[key, row], value),
                )  # fmt: skip
            tile.sweep(e, count, self.keys, scoring, keep_scores, inline=not self.attrs["softcap"])
            for column in columns:
                e.store(decay[column], exp_flushed(highest[column] - peak[column]))
                e.store(highest[column], peak[column])
                e.store(total[column], total[column] * decay[column])
            self._exponentiate(e, count, peak, total)
            mixing = Operands(
                (count,),
                lambda feature: lambda t: self.v[(*head, start + t[0], feature)],
                lambda t, column: self.weights[t[0], column],
            )
            tile.sweep(e, self.size, self.size, mixing, add_values)

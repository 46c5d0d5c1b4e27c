"""Attention in one pass over the keys, with a softmax that is corrected as it goes.

Queries run along the lanes. So keys and values are read where they lie, and the softmax needs no
sum across lanes. A few queries, as in decoding, have a schedule of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

from onnxkiln_passes.ir import composites, sizes
from onnxkiln_passes.ir.dtypes import F32
from onnxkiln_passes.ir.expr import Buffer, Expr, Formula, Load, at_least, const
from onnxkiln_passes.ir.graph import Node
from onnxkiln_passes.ir.sizes import Shape, Size

from ...emit.approximations import exp_flushed
from ...emit.emitter import Emitter
from ...emit.intrinsics import multiply_add, raw
from ...emit.transposition import copy_across
from ...emit.typical_sizes import guess
from ...kernel import flat
from ...plan import THREADS, Plan, Stage, scratch
from ..loops import fill, materialize
from ..matmul.products import addressable
from ..matmul.tile import Operands, Rows, Tile
from .decoding import Decoding
from .masked_keys import MaskedKeys, largest_key, masked_tail
from .problem import KEYS, LOWEST, VALUES, Attention, of_head
from .rounded import RoundedFactors
from .survey import Survey

_FEW_AFTER_BLOCKS, _MANY_QUERIES, _MANY_KEYS = 3, 256, 256
_SOFTMAX_STEPS, _BLOCKS_A_ROUNDING = 16, 12


def attention(plan: Plan) -> bool:
    anchors = plan.kernel.anchors
    if (
        not anchors
        or anchors[0].op is not composites.attention
        or anchors[0].result.dtype is not F32
    ):
        return False
    (node,), tile = anchors, _tile(plan, anchors[0])
    whole = Attention(plan, node)
    few = sizes.select(sizes.less(whole.keys, _MANY_KEYS), tile.lanes // 2, tile.lanes)
    in_blocks = sizes.less(few, whole.queries)
    # The queries after the last whole block are decoded too, if they are very few.
    rest = whole.queries % tile.width
    decoded = rest * sizes.less_equal(rest, sizes.select(in_blocks, _FEW_AFTER_BLOCKS, few))
    # Caches may have rows even if there is nothing to attend.
    attends = sizes.all_of(sizes.less(0, n) for n in node.result.shape) if whole.caches else 1
    with plan.only_if(1 - attends * (1 - in_blocks)):
        for operand, cache in whole.caches.items():
            fill(plan, cache, plan.kernel.operands(node)[operand])
    if in_blocks != 0:
        with plan.only_if(attends * in_blocks):
            _Attention(plan, node).add_stage(whole.queries - decoded)
    if decoded != 0:
        with plan.only_if(attends):
            Decoding(plan, node, decoded).add_stages()
    return True


def _tile(plan: Plan, node: Node) -> Tile:
    return Tile.choose(plan, F32, 2 * plan.target.lanes(), node.operands[KEYS].shape[-2])


class _Attention(Attention):
    def __init__(self, plan: Plan, node: Node) -> None:
        super().__init__(plan, node)
        self.tile = tile = _tile(plan, node)
        k, v = (
            flat(self.caches[operand], x.shape) if operand in self.caches else x
            for operand, x in ((KEYS, self.k), (VALUES, self.v))
        )
        rounding = RoundedFactors.rounding_for(plan, self.depth)
        # Keys and values that many blocks of queries read are worth laying side by side first.
        self.copies = not rounding and plan.knob(
            "copy_keys", sizes.at_most(_MANY_QUERIES, self.q.shape[-2]), (False, True)
        )
        self.k, self.v = ((materialize if self.copies else addressable)(plan, x) for x in (k, v))
        self.block = tile.rows * plan.knob("key_tiles", 32, (8, 16, 20, 32, 48))
        self.rounded = rounding and RoundedFactors(
            plan, rounding, tile, (self.keys, self.size), self.block
        )
        self.buffers = self.block_of_queries, self.weights, self.sums, self.rows = (
            scratch("queries", F32, self.depth, tile.width),
            scratch("weights", F32, self.block, tile.width),
            scratch("sums", F32, self.size, tile.width),
            scratch("rows", F32, tile.width, self.size),
        )
        self.totals = scratch("totals", F32, tile.width)
        # A mask that differs from query to query is transposed to lie as the scores do.
        self.transposed_masks = {
            mask: scratch(f"mask{number}", mask.dtype, self.block, tile.width)
            for number, mask in enumerate(self.masks)
            if mask.rank > 1 and mask.shape[-2] != 1
        }
        self.hides_keys = any(mask.rank and mask.shape[-1] != 1 for mask in self.masks)
        self.survey: Survey | None = None

    def add_stage(self, count: Size) -> None:
        """For the first `count` queries."""
        if self.transposed_masks and self.hides_keys:
            self.survey = Survey(self, list(self.transposed_masks), self.tile.width)
        # The layers around attention give each thread a run of rows. So does this, if it can.
        blocks = sizes.ceil_divide(count, self.tile.width)
        images = self.heads[0] if self.heads else 1
        even = sizes.all_of([sizes.less(images, THREADS), sizes.equal(blocks % THREADS, 0)])
        runs = 1 if self.rounded else sizes.select(even, THREADS, 1)
        heads = sizes.product(self.heads)
        tasks = self.tasks_a_head(heads, blocks)

        def body(e: Emitter, task: Size) -> None:
            run_count = e.index(runs)
            extents = (run_count, *self.heads, e.index(tasks // run_count))
            run, *head, part = map(e.index, sizes.unravel(task, extents), extents)
            self.emit_task(e, tuple(head), e.index(run * extents[-1] + part), tasks, blocks)

        cycles = heads * self.cycles(self.queries, self.keys)
        flops = 2 * heads * count * self.keys * (self.depth + self.size)
        self.plan.stages.append(Stage(heads * tasks, cycles, body, self.memory(), flops))

    def cycles(self, queries: Size, keys: Size) -> Size:
        """Of one head."""
        if not self.rounded:
            return self.tile.cycles(queries, self.depth + self.size + _SOFTMAX_STEPS, keys)
        products = self.tile.cycles(queries, self.rounded.timed_steps + _SOFTMAX_STEPS, keys)
        return products + keys * self.rounded.key_cycles

    def memory(self) -> list[Buffer]:
        rounded = self.rounded.memory if self.rounded else ()
        return [*self.buffers, self.totals, *self.transposed_masks.values(), *rounded]

    def tasks_a_head(self, heads: Size, blocks: Size) -> Size:
        """Each task that takes rounded factors rounds them again, so such tasks are few."""
        if not self.rounded:
            return blocks
        wanted = sizes.ceil_divide(2 * THREADS, sizes.maximum(heads, 1))
        return sizes.minimum(blocks, sizes.maximum(wanted, blocks // _BLOCKS_A_ROUNDING))

    def emit_task(self, e: Emitter, head: Shape, task: Size, tasks: Size, blocks: Size) -> None:
        """One of the `tasks` that share a head's first `blocks` of queries."""
        width = self.tile.width
        if not self.rounded:
            e.choose(at_least(blocks, task + 1), lambda: self._emit_block(e, head, task * width))
            return
        first, end = (e.index(k * blocks // tasks) for k in (task, task + 1))
        self.rounded.round_head(e, of_head(self.k, head), of_head(self.v, head))
        with e.loop(end - first) as block:
            self._emit_block(e, head, e.index(first + block) * width)

    def _emit_block(self, e: Emitter, head: Shape, first: Size) -> None:
        """Computes and stores one head's block of queries."""
        self._many(e, head, first)
        with e.loop(e.index(sizes.minimum(self.tile.width, self.queries - first))) as row:
            query, total = e.index(first + row, self.queries), self.totals[row]
            self.finish_row(e, head, query, total, lambda column: self.rows[row, column])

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
        if self.rounded:
            self.rounded.round_queries(e, self.block_of_queries)
        masked = self._masked_keys(e, head, first) if self.hides_keys else None
        for keys in masked.passes(e, highest.__getitem__) if masked else [self.keys]:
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

    def _masked_keys(self, e: Emitter, head: Shape, first: Size) -> MaskedKeys:
        tile, queries = self.tile, Formula.of(self.block_of_queries)
        if survey := self.survey:
            tail = survey.tail(head, first)
            return MaskedKeys(tile, self.keys, tail, queries, lambda _: survey.largest_key(head))
        rows = sizes.minimum(tile.width, self.queries - first) if self.transposed_masks else 1
        tail = masked_tail(e, self.offsets(head, first, rows), tile.lanes)
        largest = partial(largest_key, of_head(self.k, head), of_head(self.v, head))
        return MaskedKeys(tile, self.keys, tail, queries, largest)

    def _attend(
        self, e: Emitter, head: Shape, first: Size, keys: Size, highest: Buffer, total: Buffer
    ) -> None:
        """Leaves each query's weighted sum of the first `keys` values, and its softmax's terms."""
        tile, columns = self.tile, self.tile.columns()
        multiplier = self.rounded.tile if self.rounded else tile
        peak, decay = (e.local(F32, tile.width) for _ in range(2))
        for column in columns:
            e.store(highest[column], const(LOWEST, F32))
            e.store(total[column], const(0, F32))
        e.vectors(
            self.size * tile.width, [tile.lanes], lambda k: e.store(self.sums[0, k], const(0, F32))
        )
        with e.loop(sizes.ceil_divide(keys, self.block)) as block:
            start = block * self.block
            count = e.index(sizes.minimum(self.block, keys - start), self.block + 1)
            # Keys whose masks are all alike share the first row of the transposed ones.
            alike: Size = 0
            if self.survey:
                steady = e.read_index(self.survey.steady_keys(head, first)) - start
                alike = e.index(sizes.maximum(sizes.minimum(steady, count) - tile.lanes, 0))

            def keep_scores(rows: Rows) -> None:
                for (key, dots), column in product(rows, columns):
                    masks = (
                        self.transposed_masks[x][sizes.maximum(key - alike, 0), column]
                        if x in self.transposed_masks
                        else x[(*head, 0, start + key)]
                        for x in self.masks
                    )
                    score = e.let(self.score(dots(column), masks))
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
            if self.rounded:
                scoring = self.rounded.scoring(start)
            for mask, transposed in self.transposed_masks.items():
                copy_across(
                    e, tile.width, count - alike, tile.lanes,
                    lambda row, key: mask[(*head, self._query(first + row), start + alike + key)],
                    lambda row, key, value: e.store(transposed[key, row], value),
                )  # fmt: skip
            multiplier.sweep(
                e, count, self.keys, scoring, keep_scores, inline=not self.attrs["softcap"]
            )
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
            if self.rounded:
                mixing = self.rounded.mixing(e, block, count, self.weights)
            multiplier.sweep(e, self.size, self.size, mixing, add_values)

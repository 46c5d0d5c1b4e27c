"""Attention in one pass over the keys, with a softmax that is corrected as it goes.

A block takes a few queries. Each has a row of threads: one for each key of a tile while scores are
made, then one for each column of the values. No size need be known when compiling.
"""

from __future__ import annotations

import math

import numpy as np

from onnxkiln_passes.ir import composites, sizes
from onnxkiln_passes.ir.dtypes import I64
from onnxkiln_passes.ir.expr import Buffer, Expr, apply, const, reduce, when
from onnxkiln_passes.ir.sizes import Shape, Size

from ...emit.typical_sizes import guess
from ..emitter import DeviceEmitter
from ..limits import WARP
from ..plan import GpuPlan, Grid


def attention(plan: GpuPlan) -> bool:
    anchors = plan.kernel.anchors
    if not anchors or (node := anchors[0]).op is not composites.attention:
        return False
    (q, k, v, *masks), attrs, dtype = plan.operands(node), node.attrs, node.result.dtype
    *heads, queries, size = node.result.shape
    keys, depth = k.shape[-2:]
    group = plan.knob("queries", 8, (2, 4, 8))
    columns = plan.knob("value_columns", min(math.ceil(guess(size) / WARP), 4) or 1, (1, 2, 3, 4))
    extents = (*heads, sizes.ceil_divide(queries, group), sizes.ceil_divide(size, columns * WARP))
    zero = const(0, dtype)

    def body(e: DeviceEmitter, block: Size, thread: Size) -> None:
        *head, down, along = e.unravel(block, extents)
        row, lane = e.unravel(thread, (group, WARP))
        query = e.index(sizes.minimum(down * group + row, queries - 1), queries)
        wanted = [(along * columns + j) * WARP + lane for j in range(columns)]
        features = [e.index(sizes.minimum(column, size - 1), size) for column in wanted]
        some_q, scores, weights = (e.shared(dtype, group, WARP) for _ in range(3))
        some_k = e.shared(dtype, WARP, WARP + 1)
        # Not -inf, which a masked score could not be taken from.
        highest = e.variable(const(float(np.finfo(dtype.storage).min), dtype))
        total, *sums = (e.variable(zero) for _ in range(columns + 1))

        def of_row(combine: str, memory: Buffer) -> Expr:
            return reduce(combine, [WARP], (), lambda r: memory[row, r[0]])

        def dot_product(start: Size) -> Expr:
            dot = e.variable(zero)
            with e.loop(sizes.ceil_divide(depth, WARP)) as chunk:
                d = chunk * WARP + lane
                e.store(some_q[row, lane], when([depth - 1 - d], q[(*head, query, d)], zero))
                with e.loop(WARP // group) as turn:
                    key = turn * group + row
                    margins = [depth - 1 - d, keys - 1 - start - key]
                    e.store(some_k[key, lane], when(margins, k[(*head, start + key, d)], zero))
                e.barrier()
                term = lambda r: some_q[row, r[0]] * some_k[lane, r[0]]
                e.accumulate(dot, reduce("add", [WARP], (), term))
                e.barrier()
            return e.let(dot)

        def score_of(dot: Expr, index: Shape) -> Expr:
            bias, keep, fill = (mask[index] for mask in masks)
            scale, softcap = attrs["scale"], attrs["softcap"]
            return composites.attention_score(dot, bias, keep, fill, scale, softcap)

        with e.loop(sizes.ceil_divide(keys, WARP)) as tile:
            start = tile * WARP
            score = score_of(dot_product(start), (*head, query, start + lane))
            score = e.let(when([keys - 1 - start - lane], score, const(-math.inf, dtype)))
            e.store(scores[row, lane], score)
            e.barrier()
            peak = e.let(apply("max", highest, of_row("max", scores)))
            decay = e.let(apply("exp", highest - peak))
            e.store(highest, peak)
            e.store(weights[row, lane], apply("exp", score - peak))
            e.barrier()
            for place in (total, *sums):
                e.store(place, place * decay)
            with e.loop(sizes.minimum(WARP, keys - start)) as t:
                weight, key = e.let(weights[row, t]), e.index(start + t, keys)
                e.accumulate(total, weight)
                for place, feature in zip(sums, features):
                    e.accumulate(place, weight * v[(*head, key, feature)])
        defined = total > 0 if attrs["nan_to_zero"] else const(keys, I64) > 0
        for place, column, feature in zip(sums, wanted, features):
            e.store(place, place / total)
            with e.when(~defined):  # Weights of zero still pass on values that are not finite.
                e.store(place, zero)
                with e.loop(keys) as key:
                    value = v[(*head, key, feature)]  # Not times zero, which a driver may drop.
                    spoils = apply("isnan", value) | apply("equal", abs(value), math.inf)
                    e.store(place, apply("select", spoils, math.nan, place))
            result = e.let(place)
            e.choose(
                [queries - 1 - down * group - row, size - 1 - column],
                lambda: e.store(*plan.kernel.finish((*head, query, feature), result)),
            )

    flops = 2 * sizes.product([*heads, queries, keys]) * (depth + size)
    plan.grids.append(Grid(sizes.product(extents), body, 1, group * WARP, flops))
    return True

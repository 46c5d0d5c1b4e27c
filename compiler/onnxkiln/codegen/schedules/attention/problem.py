"""One attention node, as both ways to compute it see it."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from onnxkiln_passes.ir import composites
from onnxkiln_passes.ir.dtypes import F32, I64
from onnxkiln_passes.ir.expr import Expr, Formula, Load, const, reduce
from onnxkiln_passes.ir.graph import Node
from onnxkiln_passes.ir.kinds import viewed
from onnxkiln_passes.ir.sizes import Shape, Size

from ...emit.emitter import Emitter
from ...plan import Plan

LOWEST = float(np.finfo(np.float32).min)  # Not -inf, which a masked score could not be taken from.
KEYS, VALUES = 1, 2  # Among the operands.


def of_head(x: Formula, head: Shape) -> Formula:
    return Formula(x.dtype, x.shape[-2:], lambda i: x[(*head, *i)])


class Attention:
    def __init__(self, plan: Plan, node: Node) -> None:
        self.plan, self.attrs = plan, node.attrs
        q, self.k, self.v, *self.masks = plan.kernel.operands(node)[:6]
        self.finish: Callable[[Shape, Expr], tuple[Load, Expr]] = plan.kernel.finish
        self.q = Formula(F32, q.shape, lambda index: q[index] * node.attrs["scale"])
        *self.heads, self.queries, self.size = node.result.shape
        self.keys, self.depth = self.k.shape[-2:]
        # The kernel's further results are copies of its keys or values.
        outputs = dict(list(plan.kernel.outputs.items())[1:])
        sources = {operand: viewed(node.operands[operand]) for operand in (KEYS, VALUES)}
        self.caches = {operand: outputs[x] for operand, x in sources.items() if x in outputs}

    def score(self, dot: Expr, masks: Iterable[Expr]) -> Expr:
        bias, keep, fill = masks
        return composites.attention_score(dot, bias, keep, fill, 1.0, self.attrs["softcap"])

    def offsets(self, head: Shape, first: Size, rows: Size) -> Formula:
        """By query and key, the score that a dot product of zero would get."""

        def offset(i: Shape) -> Expr:
            index = (*head, first + i[0], i[1])
            return self.score(const(0, F32), (mask[index] for mask in self.masks))

        return Formula(F32, (rows, self.keys), offset)

    def finish_row(
        self, e: Emitter, head: Shape, query: Size, total: Expr, row: Callable[[Size], Load]
    ) -> None:
        """Stores a query's result, from a `row` of scratch memory. `total` is its weights' sum.

        A row whose weights all count as zero is zero, unless a value is not finite.
        """
        lanes = self.plan.target.lanes()
        weighted = total > 0 if self.attrs["nan_to_zero"] else const(self.keys, I64) > 0

        def settle(column: Size) -> None:
            zeros = reduce("add", [self.keys], (), lambda t: self.v[(*head, *t, column)] * 0)
            e.store(row(column), zeros)

        def store(column: Size) -> None:
            e.store(*self.finish((*head, query, column), row(column)))

        with e.when(~weighted):
            e.vectors(self.size, [lanes], settle)
        e.vectors(self.size, [lanes], store)

"""Leaves out the last keys where a block of queries has them all masked: padding, or the future.

That is a guess, which is checked afterwards. It stands only if each weight that was left out is
exactly zero, and nothing left out is infinite or NaN. If not, the block is done again in full.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from onnxkiln_passes.ir.dtypes import BOOL, F32, I32, I64
from onnxkiln_passes.ir.expr import Expr, Formula, Load, apply, at_least, const, reduce
from onnxkiln_passes.ir.sizes import Size

from ...emit.emitter import Emitter
from ..matmul.tile import Tile

_MASKED = -5000.0  # Masks add anything from -10,000 to minus infinity.
_NO_WEIGHT = -100.0  # This far below a row's highest score, a weight is zero.


@dataclass(frozen=True)
class MaskedKeys:
    """For one head and one block of queries."""

    tile: Tile
    offsets: Formula  # By query and key, the score that a dot product of zero would get.
    queries: Formula  # By feature and query.
    keys: Formula
    values: Formula

    def passes(self, e: Emitter, highest: Callable[[Size], Expr]) -> Iterator[Size]:
        """Opens a loop, and yields how many keys to use. That leaves each query's `highest`."""
        total, again = self.keys.shape[0], e.local(BOOL, 1)[0]
        left_out, ceiling = e.local(I64, 1)[0], e.local(F32, 1)[0]
        e.store(left_out, const(0, I64))
        e.store(ceiling, const(-math.inf, F32))
        e.store(again, const(total, I64) > self.tile.lanes)
        with e.repeat_while(again):
            start = total - self.tile.lanes - e.read_index(left_out)
            extents = (self.offsets.shape[0], self.tile.lanes)
            most = e.let(reduce("max", extents, (), lambda i: self.offsets[i[0], start + i[1]]))
            with e.when(most < _MASKED):
                e.store(left_out, left_out + self.tile.lanes)
                e.store(ceiling, apply("max", ceiling, most))
            e.store(again, (most < _MASKED) & (const(start, I64) > self.tile.lanes))
        e.store(again, const(True, BOOL))
        with e.repeat_while(again):
            count = e.index(e.read_index(left_out) // self.tile.rows) * self.tile.rows
            yield e.index(total - count)
            e.store(again, const(False, BOOL))
            e.choose(at_least(count, 1), lambda: self._check(e, count, ceiling, highest, again))
            e.store(left_out, const(0, I64))

    def _check(
        self, e: Emitter, count: Size, ceiling: Expr, highest: Callable[[Size], Expr], failed: Load
    ) -> None:
        first = self.keys.shape[0] - count

        def over(combine: str, x: Formula, change: Callable[[Expr], Expr]) -> Expr:
            return reduce(combine, (count, x.shape[1]), (), lambda i: change(x[first + i[0], i[1]]))

        # As integers, magnitudes keep their order and NaN is above them all.
        largest = over("max", self.keys, lambda k: abs(k).bitcast(I32)).bitcast(F32)
        largest = e.let(largest + over("add", self.values, lambda v: v * 0))
        for j in self.tile.columns():
            norm = reduce("add", self.queries.shape[:1], (), lambda d: abs(self.queries[d[0], j]))
            with e.when(~(norm * largest + ceiling - highest(j) < _NO_WEIGHT)):
                e.store(failed, const(True, BOOL))

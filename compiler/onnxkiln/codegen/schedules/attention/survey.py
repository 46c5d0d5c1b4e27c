"""Looks once at a mask that differs from query to query, for all the heads that share it."""

from __future__ import annotations

from collections.abc import Sequence

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.dtypes import BOOL, F32, I32, I64, U8
from onnxkiln_passes.ir.expr import Expr, Formula, Load, apply, const, reduce
from onnxkiln_passes.ir.primitives import common_shape
from onnxkiln_passes.ir.sizes import Shape, Size

from ...emit.emitter import Emitter
from ...plan import Stage
from .masked_keys import Tail, largest_key, masked_tail
from .problem import Attention, of_head

_STRIP = 64  # Keys.


class Survey:
    """Adds the stages whose findings its methods read."""

    def __init__(self, whole: Attention, varying: Sequence[Formula], width: int) -> None:
        self._whole, self._varying, self._width = whole, varying, width
        plan, blocks = whole.plan, sizes.ceil_divide(whole.queries, width)
        ones = (1,) * len(whole.heads)
        self._blocks = (*common_shape(ones, *(x.shape[:-2] for x in whole.masks)), blocks)
        self._key_heads = common_shape(ones, whole.k.shape[:-2], whole.v.shape[:-2])
        self._tails, self._ceilings, self._steady = (
            plan.temporary(dtype, *self._blocks) for dtype in (I64, F32, I64)
        )
        self._largest = plan.temporary(F32, *self._key_heads, 1)
        masks, key_heads = sizes.product(self._blocks), sizes.product(self._key_heads)
        plan.stages += [
            Stage(masks, masks * width * whole.keys // 4, self._scan_masks),
            Stage(key_heads, key_heads * whole.keys * whole.depth // 4, self._scan_keys),
        ]

    def tail(self, head: Shape, first: Size) -> Tail:
        block = (*head, first // self._width)
        return Tail(Formula.of(self._tails)[block], Formula.of(self._ceilings)[block])

    def steady_keys(self, head: Shape, first: Size) -> Expr:
        """For so many keys, each query of a block has the masks that it has for the first."""
        return Formula.of(self._steady)[(*head, first // self._width)]

    def largest_key(self, head: Shape) -> Expr:
        return Formula.of(self._largest)[(*head, 0)]

    def _scan_keys(self, e: Emitter, task: Size) -> None:
        head = tuple(map(e.index, sizes.unravel(task, self._key_heads), self._key_heads))
        keys, values = of_head(self._whole.k, head), of_head(self._whole.v, head)
        e.store(self._largest[(*head, 0)], largest_key(keys, values, self._whole.keys))

    def _scan_masks(self, e: Emitter, task: Size) -> None:
        block = tuple(map(e.index, sizes.unravel(task, self._blocks), self._blocks))
        head, first = block[:-1], block[-1] * self._width
        rows = e.index(sizes.minimum(self._width, self._whole.queries - first), self._width + 1)
        offsets = self._whole.offsets(head, first, rows)
        tail = masked_tail(e, offsets, self._whole.plan.target.lanes())
        e.store(self._tails[block], tail.length)
        e.store(self._ceilings[block], tail.ceiling)
        e.store(self._steady[block], self._count_steady(e, head, first, rows))

    def _count_steady(self, e: Emitter, head: Shape, first: Size, rows: Size) -> Load:
        keys, count, again = self._whole.keys, e.local(I64, 1)[0], e.local(BOOL, 1)[0]
        e.store(count, const(0, I64))
        e.store(again, const(keys, I64) >= _STRIP)
        with e.repeat_while(again):
            start = e.read_index(count)
            for mask in self._varying:

                def differs(i: Shape) -> Expr:
                    a, b = (_bits(mask[(*head, first + i[0], t)]) for t in (0, start + i[1]))
                    return (~apply("equal", a, b)).astype(a.dtype)

                changes = reduce("max", (rows, _STRIP), (), differs)
                e.store(again, again & apply("equal", changes, 0))
            with e.when(again):
                e.store(count, count + _STRIP)
            e.store(again, again & (count + _STRIP <= const(keys, I64)))
        return count


def _bits(x: Expr) -> Expr:
    return x.astype(U8) if x.dtype is BOOL else x.bitcast(I32)

"""Non-maximum suppression. A heap orders only the boxes that are looked at."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.dtypes import BOOL, F32, I64
from onnxkiln_passes.ir.expr import Buffer, Expr, Formula, apply, const
from onnxkiln_passes.ir.irregular import intersection_over_union
from onnxkiln_passes.ir.sizes import Size

from ...emit.emitter import Emitter
from ...emit.lanes import lanes_in
from ...emit.variables import as_long_as, variable
from ...plan import Plan, Stage, scratch
from .sorting import sort_key

_BOX_BITS = 32  # An entry holds its score's key above these, so that a tie goes to the first box.
_LAST_BOX = 2**_BOX_BITS - 1


def suppress(
    plan: Plan, boxes: Formula, scores: Formula, allowed: Formula, *floor: Formula, most: Size
) -> None:
    (batch, classes, count), out = scores.shape, plan.kernel.output
    lanes = plan.target.lanes(F32.itemsize)
    entries, kept = scratch("heap", I64, count + 1), scratch("kept", F32, 4, most + lanes)

    def is_beaten(e: Emitter, corners: Sequence[Expr], rivals: Expr) -> Expr:
        beaten, compared = e.local(BOOL, 1)[0], variable(e, 0)
        e.store(beaten, const(False, BOOL))
        with as_long_as(e, (compared < rivals) & ~beaten):
            at = e.read_index(compared) + lanes_in(lanes)
            others = [kept[k, at] for k in range(4)]
            extremes = partial(apply, "max"), partial(apply, "min")
            with e.when(intersection_over_union(corners, others, *extremes) > allowed[()]):
                e.store(beaten, const(True, BOOL))
            e.store(compared, compared + lanes)
        return beaten

    def body(e: Emitter, task: Size) -> None:
        image, label = map(e.index, sizes.unravel(task, (batch, classes)), (batch, classes))
        e.vectors(most, [lanes], lambda k: e.store(out[task * most + k], const(-1, I64)))
        heap, taken = _Heap(e, entries), variable(e, 0)
        with e.loop(count) as box:
            score = scores[image, label, box]
            entry = sort_key(score).astype(I64) * 2**_BOX_BITS + const(_LAST_BOX - box, I64)
            heap.append(entry, score > floor[0][()] if floor else const(True, BOOL))
        heap.arrange()
        with as_long_as(e, (heap.size > 0) & (taken < const(most, I64))):
            box = e.read_index(~heap.pop() & _LAST_BOX, count)
            corners = [e.let(boxes[image, box, k]) for k in range(4)]
            with e.when(~is_beaten(e, corners, taken)):
                slot = e.read_index(taken)
                for k, corner in enumerate(corners):  # Its copies fill the last vector.
                    e.store(kept[k, slot + lanes_in(lanes)], corner)
                e.store(out[task * most + slot], const(box, I64))
                e.store(taken, taken + 1)

    tasks = batch * classes
    plan.stages.append(Stage(tasks, tasks * (8 * count + 200 * most), body, [entries, kept]))


class _Heap:
    """A binary heap, largest first. After its last entry stands one that is less than any."""

    def __init__(self, e: Emitter, entries: Buffer) -> None:
        self.e, self.entries, self.size = e, entries, variable(e, 0)

    def append(self, entry: Expr, wanted: Expr) -> None:
        self.e.store(self.entries[self.e.read_index(self.size)], entry)
        self.e.store(self.size, self.size + wanted.astype(I64))

    def arrange(self) -> None:
        size = self._close()
        with self.e.loop(size // 2) as k:
            root = self.e.index(size // 2 - 1 - k)
            self._sink(self.e.let(self.entries[root]), root, size)

    def pop(self) -> Expr:
        e = self.e
        e.store(self.size, self.size - 1)
        first, last = (e.let(self.entries[at]) for at in (0, e.read_index(self.size)))
        self._sink(last, 0, self._close())
        return first

    def _close(self) -> Size:
        size = self.e.read_index(self.size)
        self.e.store(self.entries[size], const(I64.limits[0], I64))
        return size

    def _sink(self, entry: Expr, root: Size, size: Size) -> None:
        e, at, sinking = self.e, variable(self.e, root), self.e.local(BOOL, 1)[0]
        e.store(sinking, const(size, I64) > 0)
        with e.repeat_while(sinking):
            parent = e.read_index(at)
            left, right = (e.let(self.entries[sizes.minimum(2 * parent + k, size)]) for k in (1, 2))
            larger = e.let(apply("max", left, right))
            e.store(self.entries[parent], apply("max", larger, entry))
            e.store(at, const(2 * parent + 1, I64) + (left < right).astype(I64))
            e.store(sinking, entry < larger)

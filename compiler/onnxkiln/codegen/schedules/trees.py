"""Tree ensembles. Each step waits for the loads of the last, so several trees walk in step."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import or_

from onnxkiln_passes.ir import decision_trees, scalars, sizes
from onnxkiln_passes.ir.decision_trees import LEAF, NEXT, descend
from onnxkiln_passes.ir.dtypes import BOOL
from onnxkiln_passes.ir.expr import Expr, apply, const
from onnxkiln_passes.ir.sizes import Size

from ..emit.emitter import Emitter
from ..plan import Plan, Stage, scratch

_BLIND_LEVELS = 8  # Below these, a walk looks every few levels whether it has only leaves left.
_LEVELS_A_LOOK = 2


def trees(plan: Plan) -> bool:
    kernel = plan.kernel
    if [node.op for node in kernel.anchors] != [decision_trees.forest]:
        return False
    (node,) = kernel.anchors
    keys, table, roots, weights = kernel.operands(node)
    depth, combine = node.attrs["depth"], node.attrs["combine"]
    (rows, groups, width), count = node.result.shape, roots.shape[1]
    assert isinstance(count, int)
    together = plan.knob("trees", 8, (4, 6, 8, 12))
    # A block of rows goes through some trees while those are in cache.
    block = plan.knob("rows", 64, (16, 32, 64, 128, 256))
    sums = scratch("sums", weights.dtype, block, width)
    widths = [plan.target.lanes(weights.dtype.itemsize)]

    def field(e: Emitter, at: Expr, offset: int) -> Expr:
        return table[[e.read_index(at) + offset]]

    def deeper(e: Emitter, row: Size, walks: Sequence[Expr], levels: int) -> Sequence[Expr]:
        def key(column: Expr) -> Expr:
            return keys[row, e.read_index(column, keys.shape[1])]

        for _ in range(levels):
            walks = [e.let(descend(lambda offset: field(e, at, offset), key)) for at in walks]
        return walks

    def to_leaves(e: Emitter, row: Size, walks: Sequence[Expr]) -> Sequence[Expr]:
        walks = deeper(e, row, walks, min(depth, _BLIND_LEVELS))
        if depth <= _BLIND_LEVELS:
            return walks
        state, unfinished = e.local(table.dtype, len(walks)), e.local(BOOL, 1)[0]

        def save(walks: Sequence[Expr]) -> None:
            for k, at in enumerate(walks):
                e.store(state[k], at)
            e.store(unfinished, reduce(or_, [field(e, at, NEXT) ^ at for at in walks]).astype(BOOL))

        def saved() -> list[Expr]:
            return [e.let(state[k]) for k in range(len(walks))]

        save(walks)
        with e.repeat_while(unfinished):
            save(deeper(e, row, saved(), _LEVELS_A_LOOK))
        return saved()

    def body(e: Emitter, task: Size) -> None:
        piece, group = map(e.index, sizes.unravel(task, tasks), tasks)
        height = sizes.minimum(block, rows - piece * block)

        def vote(first: Size, number: int) -> None:
            with e.loop(height) as r:
                starts = [roots[group, first + k] for k in range(number)]
                ends = to_leaves(e, e.index(piece * block + r, rows), starts)
                leaves = [e.read_index(field(e, at, LEAF), weights.shape[0]) for at in ends]

                def add(w: Size) -> None:
                    votes = [*(weights[leaf, w] for leaf in leaves), sums[r, w]]
                    e.store(sums[r, w], reduce(lambda a, b: apply(combine, a, b), votes))

                e.vectors(width, widths, add)

        start = const(scalars.identity(combine, weights.dtype), weights.dtype)
        with e.loop(height) as r:
            e.vectors(width, widths, lambda w: e.store(sums[r, w], start))
        if count >= together:
            with e.loop(count // together) as step:
                vote(step * together, together)
        if rest := count % together:
            vote(count - rest, rest)
        with e.loop(height) as r:
            row = e.index(piece * block + r, rows)
            e.vectors(width, widths, lambda w: e.store(*kernel.finish((row, group, w), sums[r, w])))

    tasks = (sizes.ceil_divide(rows, block), groups)
    cycles = rows * groups * count * (2 * min(depth, 16) + 2 + width // 4)
    plan.stages.append(Stage(sizes.product(tasks), cycles, body, [sums]))
    return True

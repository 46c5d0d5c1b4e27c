"""Linear attention. The columns of a state are independent, so a task takes a strip of them through
every token, and the strip stays in the first-level cache.
"""

from __future__ import annotations

from collections.abc import Callable

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.dtypes import F32
from onnxkiln_passes.ir.expr import Expr, const
from onnxkiln_passes.ir.recurrence import linear_attention
from onnxkiln_passes.ir.sizes import Size

from ...emit.emitter import Emitter
from ...emit.intrinsics import multiply_add
from ...emit.lanes import lanes_in
from ...plan import Plan, Stage, scratch

_VECTORS = 4


def recurrence(plan: Plan) -> bool:
    node = plan.kernel.body.nodes[-1]
    if node.op is not linear_attention:
        return False
    q, k, v, kept, rate, state = plan.kernel.operands(node)
    (batch, heads, depth, width), length = state.shape, v.shape[1]
    queries, lanes = sizes.maximum(q.shape[2] // heads, 1), plan.target.lanes(F32.itemsize)
    strip = _VECTORS * lanes
    columns = [j * lanes + lanes_in(lanes) for j in range(_VECTORS)]
    extents = (batch, heads, sizes.ceil_divide(width, strip))
    held, out = scratch("state", F32, depth, strip), plan.kernel.output

    def body(e: Emitter, task: Size) -> None:
        entry, head, piece = map(e.index, sizes.unravel(task, extents), extents)
        first, key_head = piece * strip, e.index(head * k.shape[2] // heads)
        count = strip if width % strip == 0 else e.index(sizes.minimum(strip, width - first))
        news, sums, staged = (e.local(F32, strip) for _ in range(3))

        def read(source: Callable[[Size], Expr]) -> None:
            """Into `staged`, whose columns beyond the last stay zero."""
            e.vectors(count, [lanes], lambda j: e.store(staged[j], source(first + j)))

        def write(row: Size, source: Callable[[Size], Expr]) -> None:
            e.store_all((staged[j], source(j)) for j in columns)
            start = sizes.ravel((entry, head, row, first), node.result.shape)
            e.vectors(count, [lanes], lambda j: e.store(out[start + j], staged[j]))

        def sum_rows(weight: Callable[[Size], Expr], row: Callable[[Size, Size], Expr]) -> None:
            e.store_all((sums[j], const(0, F32)) for j in columns)
            with e.loop(depth) as i:
                factor = e.let(weight(i))
                for j in columns:
                    e.store(sums[j], multiply_add(factor, row(i, j), sums[j]))

        e.store_all((staged[j], const(0, F32)) for j in columns)
        with e.loop(depth) as i:
            read(lambda j: state[entry, head, i, j])
            e.store_all((held[i, j], staged[j]) for j in columns)
        with e.loop(length) as t:

            def updated(i: Size, j: Size) -> Expr:
                decayed = held[i, j] * kept[entry, t, head, i]
                value = e.let(multiply_add(k[entry, t, key_head, i], news[j], decayed))
                e.store(held[i, j], value)
                return value

            def answer(query: Size, row: Callable[[Size, Size], Expr]) -> None:
                own = e.index((head * queries + query) * q.shape[2] // (heads * queries))
                sum_rows(lambda i: q[entry, t, own, i], row)
                write(depth + t * queries + query, sums.__getitem__)

            read(lambda j: v[entry, t, head, j])
            e.store_all((news[j], staged[j]) for j in columns)
            if node.attrs["retrieves"]:
                sum_rows(
                    lambda i: k[entry, t, key_head, i] * kept[entry, t, head, i],
                    lambda i, j: held[i, j],
                )
                e.store_all(
                    (news[j], rate[entry, t, head, 0] * (news[j] - sums[j])) for j in columns
                )
            answer(0, updated)
            if queries != 1:
                with e.loop(queries - 1) as other:
                    answer(other + 1, lambda i, j: held[i, j])
        with e.loop(depth) as i:
            write(i, lambda j: held[i, j])

    steps = sizes.product(state.shape) * length
    cycles = sizes.product(extents) * depth * (length + 1) * 3 * _VECTORS
    plan.stages.append(
        Stage(sizes.product(extents), cycles, body, [held], steps * (5 + 2 * queries))
    )
    return True

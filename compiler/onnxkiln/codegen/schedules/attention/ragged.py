"""Attention within texts that lie end to end. Each task runs the usual schedule on one text."""

from __future__ import annotations

import copy

from onnxkiln_passes.ir import composites, sizes
from onnxkiln_passes.ir.expr import Formula
from onnxkiln_passes.ir.graph import Node
from onnxkiln_passes.ir.sizes import Shape, Size

from ...emit.emitter import Emitter
from ...plan import Plan, Stage
from . import _Attention


def ragged_attention(plan: Plan) -> bool:
    anchors = plan.kernel.anchors
    if not anchors or anchors[0].op is not composites.ragged_attention:
        return False
    _add_stage(plan, anchors[0])
    return True


def _add_stage(plan: Plan, node: Node) -> None:
    whole = _Attention(plan, node)
    query_starts, key_starts = plan.kernel.operands(node)[-2:]
    texts, width = key_starts.shape[0] - 1, whole.tile.width
    # Texts come first, so that a thread takes the rows that it has in the layers around this.
    heads, depth = sizes.product(whole.heads), whole.depth + whole.size
    tasks = whole.tasks_a_head(texts * heads, sizes.ceil_divide(node.attrs["most_queries"], width))
    extents = (texts, *whole.heads, tasks)

    def body(e: Emitter, task: Size) -> None:
        text, *head, number = map(e.index, sizes.unravel(task, extents), extents)
        part = _one_text(whole, _span(e, query_starts, text), _span(e, key_starts, text))
        part.emit_task(e, (*head, text), number, tasks, sizes.ceil_divide(part.queries, width))

    keys = whole.keys // sizes.maximum(texts, 1)  # Of an average text.
    cycles = heads * whole.cycles(whole.queries, keys)
    flops = 2 * heads * whole.queries * keys * depth
    plan.stages.append(Stage(sizes.product(extents), cycles, body, whole.memory(), flops))


def _span(e: Emitter, starts: Formula, text: Size) -> tuple[Size, Size]:
    """A text's first row, and how many it has."""
    return e.read_index(starts[text,]), e.read_index(starts[text + 1,] - starts[text,])


def _one_text(whole: _Attention, queries: tuple[Size, Size], keys: tuple[Size, Size]) -> _Attention:
    """The schedule for some of the rows. Its heads have one more axis, which is the text."""

    def in_whole(index: Shape, start: Size) -> Shape:
        *head, _, row, column = index
        return (*head, start + row, column)

    def rows(x: Formula, start: Size, count: Size) -> Formula:
        shape = (*x.shape[:-2], 1, count, x.shape[-1])
        return Formula(x.dtype, shape, lambda index: x[in_whole(index, start)])

    part = copy.copy(whole)
    part.queries, part.keys = queries[1], keys[1]
    part.q, part.k, part.v = rows(whole.q, *queries), rows(whole.k, *keys), rows(whole.v, *keys)
    part.finish = lambda index, value: whole.finish(in_whole(index, queries[0]), value)
    return part

"""Convolution of each channel with its own filter: vectors of channels, a strip of a row at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from onnxkiln_passes.ir import primitives, sizes
from onnxkiln_passes.ir.expr import Expr, Formula, const, grid, when, within
from onnxkiln_passes.ir.graph import Node
from onnxkiln_passes.ir.sizes import Shape, Size

from ..emitter import Emitter
from ..lanes import counters_in, is_dense, lane_of, lanes_in, loads_in
from ..lowering import multiply_add
from ..plan import Plan, Stage
from .gemm import has_light_epilogue, is_addressable, sole_anchor
from .loops import materialize

_LONGEST_UNROLLED = 15


def depthwise(plan: Plan) -> bool:
    node = sole_anchor(plan, primitives.conv)
    if not node or not is_depthwise(node) or node.operands[0].dtype.itemsize < 2:
        return False
    x, w = (_dense(plan, operand) for operand in plan.kernel.operands(node))
    strips = Strips(plan, node, w, inline=has_light_epilogue(plan.kernel))
    *lead, _, channels = node.result.shape
    extents = (*lead, strips.count)

    def body(e: Emitter, task: Size) -> None:
        batch, *row, strip = map(e.index, sizes.unravel(task, extents), extents)

        def store(column: Size, channel: Size, value: Expr) -> None:
            e.store(*plan.kernel.finish((batch, *row, column, channel), value))

        strips.emit(e, tuple(row), strip, channels, lambda index: x[(batch, *index)], store)

    products = node.result.count * sizes.product(w.shape[:-1])
    cycles = (products + 4 * node.result.count) // (2 * strips.lanes)
    plan.stages.append(Stage(sizes.product(extents), cycles, body, flops=2 * products))
    return True


def is_depthwise(node: Node) -> bool:
    *_, length, depth, columns = node.operands[1].shape
    short = isinstance(length, int) and length <= 64
    return (
        node.op is primitives.conv and depth == 1 and columns == node.attrs["groups"] != 1 and short
    )


def _dense(plan: Plan, source: Formula) -> Formula:
    index = grid(source.shape)
    dense = all(
        is_dense(x, c) for x in loads_in(source.element(index)) for c in counters_in(index[-1:])
    )
    return source if dense and is_addressable(source) else materialize(plan, source)


class Strips:
    """Each input vector is loaded once for all the sums in a strip that it belongs to."""

    def __init__(self, plan: Plan, node: Node, w: Formula, *, inline: bool) -> None:
        self.w, self.attrs, self.inline, self.dtype = w, node.attrs, inline, node.result.dtype
        self.space, self.width = node.operands[0].shape[1:-1], node.result.shape[-2]
        self.lanes = plan.target.lanes(self.dtype.itemsize)
        length = 8
        if isinstance(self.width, int):
            length = sizes.ceil_divide(self.width, -(-self.width // 8))  # type: ignore[assignment]
        self.length: int = plan.knob("strip", length, (4, 6, 7, 8, 10))
        self.count = sizes.ceil_divide(self.width, self.length)

    def emit(
        self,
        e: Emitter,
        row: Shape,
        strip: Size,
        channels: Size,
        load: Callable[[Shape], Expr],
        store: Callable[[Size, Size, Expr], None],
        first_channel: Size = 0,
    ) -> None:
        def run(start: Size, length: int, *, guarded: bool) -> None:
            def vector(c: Size) -> None:
                sums = self._sums(e, row, start, length, first_channel + c, load, guarded)
                if self.inline:
                    for k in range(length):
                        store(start + k, first_channel + c, sums(k))
                else:
                    with e.loop(length) as k:
                        store(start + k, first_channel + c, sums(k))

            e.vectors(channels, [self.lanes], vector)

        def margins(strip: Size) -> list[Size]:
            start, last = strip * self.length, (strip + 1) * self.length - 1
            reach = self._column(last, self.w.shape[-3] - 1)
            return [self._column(start, 0), self.space[-1] - 1 - reach, self.width - 1 - last]

        def one_by_one() -> None:
            with e.loop(sizes.minimum(self.length, self.width - strip * self.length)) as k:
                run(strip * self.length + k, 1, guarded=True)

        def edges(remaining: list[int]) -> None:
            """Strips at known places, whose guards are all decided now."""
            first, *rest = remaining
            start = first * self.length
            this = partial(run, start, sizes.minimum(self.length, self.width - start), guarded=True)
            e.choose([first - strip] if rest else [], this, lambda: edges(rest))

        outside: Callable[[], None] = one_by_one
        if isinstance(self.count, int):
            ragged = [
                s for s in range(self.count) if not all(sizes.at_most(0, m) for m in margins(s))
            ]
            if len(ragged) == self.count <= 3:
                edges(ragged)
                return
            if 0 < len(ragged) <= 3:
                outside = partial(edges, ragged)
        e.choose(
            margins(strip), lambda: run(strip * self.length, self.length, guarded=False), outside
        )

    def _column(self, output: Size, tap: Size, axis: int = -1) -> Size:
        before = self.attrs["pads"][axis][0]
        place: Size = (
            output * self.attrs["strides"][axis] + tap * self.attrs["dilations"][axis] - before
        )
        return place

    def _sums(
        self,
        e: Emitter,
        row: Shape,
        start: Size,
        length: int,
        c: Size,
        load: Callable[[Shape], Expr],
        guarded: bool,
    ) -> Callable[[Size], Expr]:
        lane = lane_of(c)
        lanes = lanes_in(lane.width if lane else 1)
        sums = e.local(self.dtype, length, self.lanes)
        for k in range(length):
            e.store(sums[k, lanes], const(0, self.dtype))
        *outer, taps = self.w.shape[:-2]
        assert isinstance(taps, int)
        step = taps if taps <= _LONGEST_UNROLLED else 1
        with e.loops([*outer, taps // step]) as (*tap_row, tap_group):
            source_row = [self._column(i, k, axis) for axis, (i, k) in enumerate(zip(row, tap_row))]

            def accumulate() -> None:
                users: dict[Size, list[tuple[int, Size]]] = {}
                for k in range(length):
                    for tap in (tap_group * step + t for t in range(step)):
                        users.setdefault(self._column(start + k, tap), []).append((k, tap))
                for column, pairs in users.items():
                    margins = within([column], self.space[-1:]) if guarded else ()
                    value = load((*source_row, column, c)).astype(self.dtype)
                    value = e.let(when(margins, value, const(0, self.dtype)))
                    for k, tap in pairs if not any(sizes.at_most(m, -1) for m in margins) else ():
                        weight = self.w[(*tap_row, tap, 0, c)].astype(self.dtype)
                        e.store(sums[k, lanes], multiply_add(value, weight, sums[k, lanes]))

            e.choose(within(source_row, self.space[:-1]), accumulate)
        results = e.local(self.dtype, length, self.lanes)
        for k in range(length):
            e.store(results[k, lanes], sums[k, lanes])
        return lambda k: results[k, lanes]

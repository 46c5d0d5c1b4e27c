"""Depthwise convolution: a thread makes a run of outputs of one channel, which share its loads."""

from __future__ import annotations

from onnxkiln_passes.ir import primitives, sizes
from onnxkiln_passes.ir.expr import Expr, const, when, within
from onnxkiln_passes.ir.sizes import Shape, Size

from ...product import sole_anchor
from ..emitter import DeviceEmitter
from ..plan import GpuPlan
from .elements import for_each

_WIDEST = 16  # The taps along the last axis are unrolled.


def depthwise(plan: GpuPlan) -> bool:
    node = sole_anchor(plan.kernel, primitives.conv)
    if not node or (groups := node.attrs["groups"]) == 1:
        return False
    *taps, width, depth, filters = node.operands[1].shape
    if depth != 1 or not isinstance(width, int) or width > _WIDEST:
        return False
    (x, w), dtype = plan.operands(node), node.result.dtype
    *lines, length, _ = node.result.shape
    steps = list(zip(node.attrs["strides"], node.attrs["dilations"], node.attrs["pads"]))
    run = plan.knob("run", 4, (1, 2, 4, 8))

    def body(e: DeviceEmitter, index: Shape) -> None:
        image, *line, piece, channel = map(e.index, index, shape)
        sums = e.zeros(dtype, run)

        def source(place: list[Size], tap: Shape) -> Expr:
            at = [i * s + j * d - pad for i, j, (s, d, (pad, _)) in zip(place, tap, steps)]
            inside = x[(image, *at, channel // (filters // groups))]
            return when(within(at, x.shape[1:-1]), inside, const(0, x.dtype)).astype(dtype)

        with e.loops(taps) as outer:
            for tap in ((*outer, j) for j in range(width)):
                weight = w[(*tap, 0, channel)].astype(dtype)
                for k in range(run):
                    e.accumulate(sums[k], source([*line, piece * run + k], tap) * weight)
        for k in range(run):
            index = (image, *line, piece * run + k, channel)
            e.choose([length - 1 - index[-2]], lambda: e.store(*plan.kernel.finish(index, sums[k])))

    shape = (*lines, sizes.ceil_divide(length, run), filters)
    for_each(plan, shape, body, 2 * node.result.count * sizes.product([*taps, width]))
    return True

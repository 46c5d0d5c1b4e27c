"""Panels of rounded weights.

A panel holds each block's steps, and last of all its columns' scales. Where the left operand's
bytes are offset, each block ends in a step more, from which its sums start.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.dtypes import F32, Array
from onnxkiln_passes.ir.expr import Buffer, Expr
from onnxkiln_passes.ir.sizes import Shape, Size

from ..rounding import BYTE_OFFSET, Rounding
from .layout import arrange_panels


def panel_length(rounding: Rounding, taps: int) -> int:
    return taps * rounding.blocks * (rounding.steps + rounding.is_offset) + 1


def panel_hooks(stream: Buffer, panel: Size, rounding: Rounding, taps: Shape) -> dict[str, Any]:
    """The fields of a tile's `Operands` that read one panel."""
    stored = (*taps, rounding.blocks, rounding.steps + rounding.is_offset)

    def right(k: Shape, column: Size) -> Expr:
        return stream[panel, sizes.ravel(k, stored), column]

    def block_start(block: Shape) -> Callable[[Size], Expr]:
        return lambda column: right((*block, rounding.steps), column)

    return {
        "right": right,
        "block_start": block_start if rounding.is_offset else None,
        "scales": lambda column: stream[panel, stream.shape[1] - 1, column].bitcast(F32),
    }


def arrange_rounded(array: Array, view: tuple[int, ...], width: int, rounding: Rounding) -> Array:
    """`[batch, taps, depth, groups, columns]` as `[panels, panel_length, width]`."""
    _, taps, depth, *_ = view
    panels = arrange_panels(array, view, width, 1, "f4").reshape(-1, taps, depth, width)
    return round_panels(panels, rounding)


def round_panels(panels: Array, rounding: Rounding) -> Array:
    """Of `[panels, taps, depth, width]`. One at a time, they stay in the cache."""
    count, taps, depth, width = panels.shape
    instruction, blocks = rounding.instruction, taps * rounding.blocks
    stream = np.empty((count, panel_length(rounding, taps), width), np.int32)
    padded = np.zeros((taps, rounding.blocks * rounding.length, width), np.float32)
    for panel, words in zip(panels, stream):
        padded[:, :depth] = panel
        rounded, scales = rounding.round_columns(padded.reshape(blocks, -1, width))
        runs = np.stack(list(rounded.reshape(-1, instruction.depth, width).swapaxes(0, 1)), -1)
        packed = np.ascontiguousarray(instruction.pack(runs)).view(np.int32)
        stored = words[:-1].reshape(blocks, -1, width)
        stored[:, : rounding.steps] = packed.reshape(blocks, -1, width)
        if rounding.is_offset:
            stored[:, -1] = -BYTE_OFFSET * rounded.sum(1, np.int32)
        words[-1] = scales.view(np.int32)
    return stream

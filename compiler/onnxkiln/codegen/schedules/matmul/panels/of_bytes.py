"""Panels of 8-bit weights, four to a step, with what makes their sums exact."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.dtypes import I32, Array
from onnxkiln_passes.ir.expr import Expr
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Shape, Size

from ....emit.emitter import Emitter
from ....instructions.byte_sums import excess, fitting
from ....instructions.instruction import Instruction
from ....plan import Plan
from ..integers import Bytes
from ..tile import Step
from .layout import Panels, Sweep, arrange_panels


def of_bytes(
    plan: Plan, source: Value, shape: Shape, depth: Shape, bytes_: Bytes, view: Shape
) -> Panels:
    """`rest` holds each column's sum, where each panel's further steps start, and those steps."""
    count, _, width = shape
    options = view, width, bytes_.instruction
    main = plan.pack(source, I32, shape, arrange_bytes, *options)
    rest = plan.pack(source, I32, None, arrange_excess, *options)

    def multiply(e: Emitter, panel: Size, rows: Sweep) -> None:
        first, end = (e.read_index(rest[count * width + panel + k]) for k in (0, 1))

        def further() -> Iterator[Step]:
            with e.loop(end - first) as n:
                at = count * (width + 1) + 1 + (first + n) * (width + 1)
                k = sizes.unravel(e.read_index(rest[at], sizes.product(depth)), depth)
                yield k, lambda column: rest[at + 1 + column]

        def start(column: Size) -> Expr:
            return rest[panel * width + column] * -bytes_.offset.astype(I32)

        def right(k: Shape, column: Size) -> Expr:
            return main[panel, sizes.ravel(k, depth), column]

        rows.in_tiles(right, start=start, further=further)

    return Panels(main, multiply)


def _byte_steps(array: Array, view: tuple[int, ...], width: int) -> Array:
    """`[panels, steps, 4 * width]`."""
    arranged = arrange_panels(array, view, width, 4, "i2")
    return arranged.reshape(math.prod(arranged.shape[:3]), -1, 4 * width)


def arrange_bytes(
    array: Array, view: tuple[int, ...], width: int, instruction: Instruction
) -> Array:
    steps = _byte_steps(array, view, width).reshape(-1, 4 * width)
    kept = fitting(steps, instruction.narrow_steps).astype(np.int8)
    return instruction.pack(kept.reshape(-1, width, 4))


def arrange_excess(
    array: Array, view: tuple[int, ...], width: int, instruction: Instruction
) -> Array:
    steps = _byte_steps(array, view, width)
    count, depth, _ = steps.shape
    numbers, weights = excess(steps.reshape(-1, 4 * width), instruction.narrow_steps)
    sums = steps.sum(1, np.int32).reshape(-1, 4).sum(1)
    starts = np.searchsorted(numbers, depth * np.arange(count + 1))
    further = np.column_stack([numbers % depth, weights.astype(np.int8).view(np.int32)])
    return np.concatenate([sums, starts, further.ravel()]).astype(np.int32)

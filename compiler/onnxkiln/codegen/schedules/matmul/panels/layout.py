"""What every kind of panel shares."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnxkiln_passes.ir.dtypes import Array
from onnxkiln_passes.ir.expr import Buffer, Expr
from onnxkiln_passes.ir.sizes import Shape, Size

from ....emit.emitter import Emitter
from ..tile import Operands


@dataclass(frozen=True)
class Layout:
    """The operand is `[*batch, *depth, groups * columns]`."""

    batch: Shape
    depth: Shape
    groups: int
    columns: Size


@dataclass(frozen=True)
class Panels:
    """Panels are numbered by batch, then group, then first column."""

    # By panel, step and column within the panel. Without it, a tile needs `unpack`.
    element: Callable[[Size, Shape, Size], Expr] | None
    stream: Buffer  # The largest buffer behind it, whose first axis counts panels.
    # Where reading `element` is costly: writes a panel to `[steps, width]`, for many rows to use.
    unpack: Callable[[Emitter, Size, Buffer], None] | None = None
    # For a row or two, instead of unpacking: a panel times a row, as sums by column.
    dot: Callable[[Emitter, Size, Callable[[Shape], Expr]], Callable[[Size], Expr]] | None = None
    # Completes a tile's operands for a panel.
    complete: Callable[[Emitter, Size, Operands], Operands] = lambda _, __, operands: operands


def arrange_panels(array: Array, view: tuple[int, ...], width: int, run: int, dtype: str) -> Array:
    """`[batch, taps, depth, groups, columns]` as panels, a column's steps in runs of `run`."""
    batch, taps, depth, groups, columns = view
    array = array.reshape(view)
    if depth % run or columns % width:
        array = np.pad(array, [(0, 0), (0, 0), (0, -depth % run), (0, 0), (0, -columns % width)])
    split = array.reshape(batch, taps, -(-depth // run), run, groups, -(-columns // width), width)
    return np.ascontiguousarray(split.transpose(0, 4, 5, 1, 2, 6, 3), dtype)


def arrange_leaf(array: Array, columns: int, inner: int, width: int) -> Array:
    """`[outer, columns, inner]` as `[panels, outer * inner, width]`."""
    rows = array.reshape(-1, columns, inner).transpose(0, 2, 1).reshape(-1, columns)
    return arrange_panels(rows, (1, 1, len(rows), 1, columns), width, 1, rows.dtype.str)

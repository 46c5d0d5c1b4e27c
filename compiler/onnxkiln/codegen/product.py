"""Matrix products and convolutions in one form: a convolution's rows are windows of its input."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxkiln_passes.ir import primitives, sizes
from onnxkiln_passes.ir.expr import Expr, Formula, const
from onnxkiln_passes.ir.graph import Node
from onnxkiln_passes.ir.sizes import Shape, Size

from .kernel import Kernel

LONG_DEPTH, BLOCK_DEPTH = 4608, 1024  # A tile adds up a longer float sum in blocks.


@dataclass(frozen=True)
class Layout:
    """The right operand is `[*batch, *depth, groups * columns]`."""

    batch: Shape
    depth: Shape
    groups: int
    columns: Size


@dataclass(frozen=True)
class Product:
    """For each index of `batch`: `rows x depth` times `depth x columns`."""

    batch: Shape
    rows: Shape
    depth: Shape
    columns: Size

    left: Formula
    window: Callable[[Shape, Shape, Shape], Shape]  # The index in `left`, by batch, row and step.
    overlaps: bool  # Whether rows share elements of `left`.

    layout: Layout
    matrix: Callable[[Shape], Size]  # Which of the right operand's matrices a batch index uses.
    right_element: Callable[[Shape, Shape, Size], Expr]  # By batch, step and column.

    index: Callable[[Shape, Shape, Size], Shape]  # In the result, by batch, row and column.


def sole_anchor(kernel: Kernel, op: object) -> Node | None:
    """The kernel's only anchor, if it is an `op` with no empty operand."""
    anchors = kernel.anchors
    fits = len(anchors) == 1 and anchors[0].op is op
    return anchors[0] if fits and all(0 not in x.shape for x in anchors[0].operands) else None


def product_of(node: Node, operands: Sequence[Formula]) -> Product:
    left, right = operands
    if node.op is primitives.conv:
        return _convolution(left, right, node.result.shape, node.attrs)
    return matrix_product(left, right, node.result.shape)


def matrix_product(a: Formula, b: Formula, result: Shape) -> Product:
    """Leading axes along which the right operand repeats count as rows."""
    *outer, columns = result
    b_batch = (1,) * (len(result) - b.rank) + b.shape[:-2]
    split = max((axis + 1 for axis, size in enumerate(b_batch) if size != 1), default=0)
    repeated = (0,) * (len(b_batch) - split)

    def matrix(batch: Shape) -> Size:
        return sizes.ravel([0 if n == 1 else i for i, n in zip(batch, b_batch)], b_batch[:split])

    return Product(
        batch=tuple(outer[:split]),
        rows=tuple(outer[split:]),
        depth=a.shape[-1:],
        columns=columns,
        left=a,
        window=lambda batch, row, k: (*batch, *row, *k),
        overlaps=False,
        layout=Layout(b.shape[:-2], b.shape[-2:-1], 1, columns),
        matrix=matrix,
        right_element=lambda batch, k, column: b[(*batch, *repeated, *k, column)],
        index=lambda batch, row, column: (*batch, *row, column),
    )


def _convolution(x: Formula, w: Formula, result: Shape, attrs: Mapping[str, Any]) -> Product:
    """Its batch is its groups."""
    groups, strides = attrs["groups"], attrs["strides"]
    channels, columns = w.shape[-2], w.shape[-1] // groups
    padded = primitives.padded(x, const(0, x.dtype), ((0, 0), *attrs["pads"], (0, 0)))
    grouped = Formula(
        x.dtype,
        (*padded.shape[:-1], groups, channels),
        lambda i: padded[(*i[:-2], i[-2] * channels + i[-1])],
    )

    def window(group: Shape, row: Shape, k: Shape) -> Shape:
        (image, *pixel), (*taps, channel) = row, k
        axes = zip(pixel, strides, taps, attrs["dilations"])
        place = (i * stride + tap * dilation for i, stride, tap, dilation in axes)
        return (image, *place, *group, channel)

    return Product(
        batch=(groups,),
        rows=result[:-1],
        depth=w.shape[:-1],
        columns=columns,
        left=grouped,
        window=window,
        overlaps=not all(map(sizes.at_most, w.shape, strides)),
        layout=Layout((), w.shape[:-1], groups, columns),
        matrix=lambda group: group[0],
        right_element=lambda group, k, column: w[(*k, group[0] * columns + column)],
        index=lambda group, row, column: (*row, group[0] * columns + column),
    )

"""Matrix products and convolutions in one form: a convolution's rows are windows of its input."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from onnxkiln_passes.ir import primitives, sizes
from onnxkiln_passes.ir.dtypes import I32
from onnxkiln_passes.ir.expr import Formula, Load, Lookup, const, grid
from onnxkiln_passes.ir.graph import Node
from onnxkiln_passes.ir.sizes import Shape, Size
from onnxkiln_passes.ir.term import walk

from ...emit.formulas import counters_in, loads_in
from ...emit.lanes import is_dense
from ...instructions import for_types
from ...kernel import flat
from ...plan import Plan
from ..loops import fill, materialize
from .integers import as_bytes
from .panels import panels
from .panels.layout import Layout, Panels
from .tile import Tile


@dataclass(frozen=True)
class Product:
    """For each index of `batch`: `rows x depth` times `depth x columns`."""

    tile: Tile
    batch: Shape
    rows: Shape
    depth: Shape  # In steps of the tile, which for integers take several elements.
    columns: Size
    left: Formula
    window: Callable[[Shape, Shape, Shape], Shape]  # The index in `left`, by batch, row and step.
    overlaps: bool  # Whether rows share elements of `left`.
    right: Panels
    matrix: Callable[[Shape], Size]  # Which of the right operand's matrices a batch index uses.
    index: Callable[[Shape, Shape, Size], Shape]  # In the result, by batch, row and column.

    @property
    def across(self) -> Size:
        return sizes.ceil_divide(self.columns, self.tile.width)

    def with_addressable_left(self, plan: Plan) -> Product:
        return dataclasses.replace(
            self, left=addressable(plan, self.left, self.tile.instruction.depth)
        )


def sole_anchor(plan: Plan, op: object) -> Node | None:
    anchors = plan.kernel.anchors
    fits = len(anchors) == 1 and anchors[0].op is op
    return anchors[0] if fits and all(0 not in x.shape for x in anchors[0].operands) else None


def _sides(plan: Plan, node: Node, left: Formula, layout: Layout) -> tuple[Tile, Formula, Panels]:
    bytes_ = as_bytes(plan, node)
    sums, depth = node.result.dtype, sizes.product(layout.depth)
    instruction = bytes_.instruction if bytes_ else for_types(plan.target, left.dtype, sums)
    tile = Tile.choose(plan, sums, layout.columns, depth, instruction)
    return tile, bytes_.of(left) if bytes_ else left, panels(plan, node, layout, tile, bytes_)


def matmul_product(plan: Plan, node: Node) -> Product:
    """Leading axes along which the right operand repeats count as rows."""
    (a, b), (*outer, columns) = plan.kernel.operands(node), node.result.shape
    b_batch = (1,) * (len(outer) + 1 - b.rank) + b.shape[:-2]
    split = max((axis + 1 for axis, size in enumerate(b_batch) if size != 1), default=0)
    tile, left, right = _sides(plan, node, a, Layout(b.shape[:-2], b.shape[-2:-1], 1, columns))

    def matrix(batch: Shape) -> Size:
        return sizes.ravel([0 if n == 1 else i for i, n in zip(batch, b_batch)], b_batch[:split])

    return Product(
        tile=tile,
        batch=tuple(outer[:split]),
        rows=tuple(outer[split:]),
        depth=tile.in_steps(a.shape[-1:]),
        columns=columns,
        left=left,
        window=lambda batch, row, k: (*batch, *row, *k),
        overlaps=False,
        right=right,
        matrix=matrix,
        index=lambda batch, row, column: (*batch, *row, column),
    )


def conv_product(plan: Plan, node: Node) -> Product:
    (x, w), groups, strides = (
        plan.kernel.operands(node),
        node.attrs["groups"],
        node.attrs["strides"],
    )
    channels, columns = w.shape[-2], w.shape[-1] // groups
    padded = primitives.padded(x, const(0, x.dtype), ((0, 0), *node.attrs["pads"], (0, 0)))
    tile, left, right = _sides(plan, node, padded, Layout((), w.shape[:-1], groups, columns))

    def window(batch: Shape, row: Shape, k: Shape) -> Shape:
        places = zip(row[1:], strides, k, node.attrs["dilations"])
        return (row[0], *(i * s + tap * d for i, s, tap, d in places), *batch, k[-1])

    return Product(
        tile=tile,
        batch=(groups,),
        rows=node.result.shape[:-1],
        depth=tile.in_steps(w.shape[:-1]),
        columns=columns,
        left=Formula(
            left.dtype,
            (*left.shape[:-1], groups, channels),
            lambda i: left[(*i[:-2], i[-2] * channels + i[-1])],
        ),
        window=window,
        overlaps=not all(map(sizes.at_most, w.shape, strides)),
        right=right,
        matrix=lambda batch: batch[0],
        index=lambda batch, row, column: (*row, batch[0] * columns + column),
    )


def has_dense_rows(source: Formula) -> bool:
    index = grid(source.shape)
    return all(
        is_dense(x, c) for x in loads_in(source.element(index)) for c in counters_in(index[-1:])
    )


def is_addressable(source: Formula) -> bool:
    """Whether a tile can read `source` in place, stepping along its last axis by a fixed stride."""
    index = grid(source.shape)
    element = source.element(index)
    if not isinstance(element, Load) or any(isinstance(t, Lookup) for t in walk(element)):
        return False
    return all(sizes.stride_of(element.address, c) is not None for c in counters_in(index[-1:]))


def addressable(plan: Plan, source: Formula, run: int = 1) -> Formula:
    """`source`, copied by an earlier stage if need be. An int32 holds each `run` of elements."""
    if run == 1:
        return source if is_addressable(source) else materialize(plan, source)
    pads = (*[(0, 0)] * (source.rank - 1), (0, -source.shape[-1] % run))
    even = primitives.padded(source, const(0, source.dtype), pads)
    buffer = plan.temporary(source.dtype, sizes.product(even.shape))
    fill(plan, buffer, even)
    shape = (*source.shape[:-1], sizes.ceil_divide(source.shape[-1], run))
    return flat(plan.alias(buffer, I32, sizes.product(shape)), shape)

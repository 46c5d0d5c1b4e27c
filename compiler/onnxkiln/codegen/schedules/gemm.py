"""Matrix products, and convolutions as products whose rows are windows of the input."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxkiln_passes.ir import primitives, sizes
from onnxkiln_passes.ir.dtypes import I16, I32
from onnxkiln_passes.ir.expr import Buffer, Expr, Formula, Load, Lookup, const, grid
from onnxkiln_passes.ir.graph import Node
from onnxkiln_passes.ir.sizes import Quotient, Shape, Size
from onnxkiln_passes.ir.term import walk

from ..emitter import Emitter
from ..kernel import Kernel, flat
from ..lanes import cost, counters_in, guess
from ..plan import Plan, Stage, byte_size, scratch
from .loops import fill, materialize
from .panels import Layout, Panels, paired, panels
from .tile import Operands, Row, Tile, store_columns

_INLINED_COST = 12  # A longer epilogue runs in a loop over the tile's rows, to keep the code small.
_PREFETCHED_BYTES = 64 << 10


@dataclass(frozen=True)
class Product:
    """For each index of `batch`: `rows x depth` times `depth x columns`."""

    batch: Shape
    rows: Shape
    depth: Shape
    columns: Size
    left: Callable[[Shape, Shape, Shape], Expr]  # By batch, row and step.
    right: Panels
    matrix: Callable[[Shape], Size]  # Which of the right operand's matrices a batch index uses.
    index: Callable[[Shape, Shape, Size], Shape]  # In the result, by batch, row and column.


def sole_anchor(plan: Plan, op: object) -> Node | None:
    anchors = plan.kernel.anchors
    fits = len(anchors) == 1 and anchors[0].op is op
    return anchors[0] if fits and all(0 not in x.shape for x in anchors[0].operands) else None


def matmul(plan: Plan) -> bool:
    if not (node := sole_anchor(plan, primitives.matmul)):
        return False
    (a, b), (*outer, columns) = plan.kernel.operands(node), node.result.shape
    constant = plan.kernel.is_constant(node.operands[1])
    # A dot product for each result beats padding a few columns, or packing for a single row.
    if not _suits_tiles(node) or guess(columns) < 3 or (outer[-1] == 1 and not constant):
        return False
    b_batch = (1,) * (len(outer) + 1 - b.rank) + b.shape[:-2]
    split = max((axis + 1 for axis, size in enumerate(b_batch) if size != 1), default=0)
    tile = Tile.choose(plan, node.result.dtype, columns, pairs=a.dtype is I16)
    a = addressable(plan, a, pairs=tile.pairs)
    product = Product(
        batch=tuple(outer[:split]),
        rows=tuple(outer[split:]),
        depth=a.shape[-1:],
        columns=columns,
        left=lambda batch, row, k: a[(*batch, *row, *k)],
        right=panels(plan, node, Layout(b.shape[:-2], b.shape[-2:-1], 1, columns), tile),
        matrix=lambda batch: sizes.ravel(
            [0 if n == 1 else i for i, n in zip(batch, b_batch)], b_batch[:split]
        ),
        index=lambda batch, row, column: (*batch, *row, column),
    )
    multiply(plan, product, tile)
    return True


def conv(plan: Plan) -> bool:
    if not (node := sole_anchor(plan, primitives.conv)) or not _suits_tiles(node):
        return False
    (x, w), groups = plan.kernel.operands(node), node.attrs["groups"]
    columns = w.shape[-1] // groups
    if groups > 1 and guess(w.shape[-2]) == 1 and guess(columns) < 4:
        return False
    tile = Tile.choose(plan, node.result.dtype, columns, pairs=x.dtype is I16)
    padded = padded_input(x, node)
    grouped = Formula(
        x.dtype,
        (*padded.shape[:-1], groups, w.shape[-2]),
        lambda i: padded[(*i[:-2], i[-2] * w.shape[-2] + i[-1])],
    )
    source = addressable(plan, grouped, pairs=tile.pairs)

    def left(batch: Shape, row: Shape, k: Shape) -> Expr:
        window = zip(row[1:], node.attrs["strides"], k, node.attrs["dilations"])
        return source[(row[0], *(i * s + tap * d for i, s, tap, d in window), *batch, k[-1])]

    product = Product(
        batch=(groups,),
        rows=node.result.shape[:-1],
        depth=paired(w.shape[:-1]) if tile.pairs else w.shape[:-1],
        columns=columns,
        left=left,
        right=panels(plan, node, Layout((), w.shape[:-1], groups, columns), tile),
        matrix=lambda batch: batch[0],
        index=lambda batch, row, column: (*row, batch[0] * columns + column),
    )
    multiply(plan, product, tile)
    return True


def _suits_tiles(node: Node) -> bool:
    return node.result.dtype.itemsize >= 4


def padded_input(x: Formula, node: Node) -> Formula:
    return primitives.padded(x, const(0, x.dtype), ((0, 0), *node.attrs["pads"], (0, 0)))


def is_addressable(source: Formula) -> bool:
    """Whether a tile can read `source` in place, stepping along its last axis by a fixed stride."""
    index = grid(source.shape)
    element = source.element(index)
    if not isinstance(element, Load) or any(isinstance(t, Lookup) for t in walk(element)):
        return False
    return all(sizes.stride_of(element.address, c) is not None for c in counters_in(index[-1:]))


def addressable(plan: Plan, source: Formula, *, pairs: bool = False) -> Formula:
    """`source`, copied by an earlier stage if need be. With `pairs`, two int16 to an element."""
    if not pairs:
        return source if is_addressable(source) else materialize(plan, source)
    pads = (*[(0, 0)] * (source.rank - 1), (0, source.shape[-1] % 2))
    even = primitives.padded(source, const(0, I16), pads)
    buffer = plan.temporary(I16, sizes.product(even.shape))
    fill(plan, buffer, even)
    shape = paired(source.shape)
    return flat(plan.alias(buffer, I32, sizes.product(shape)), shape)


def has_light_epilogue(kernel: Kernel) -> bool:
    result = kernel.anchors[-1].result
    place, value = kernel.finish(grid(result.shape), scratch("sum", result.dtype, 1)[0])
    divides = any(isinstance(term, Quotient) for term in walk(place))
    return guess(cost(value)) <= _INLINED_COST and not divides


def row_block(block: Size, blocks: Size, rows: Size, tile: Tile) -> tuple[Size, Size]:
    """The first row and the number of rows, when whole tiles are shared out evenly."""
    tiles = sizes.ceil_divide(rows, tile.rows)
    first, end = ((b * tiles // blocks) * tile.rows for b in (block, block + 1))
    return first, sizes.minimum(end, rows) - first


def multiply(plan: Plan, product: Product, tile: Tile) -> None:
    """A task is one panel by one block of rows, which stays in the cache from panel to panel."""
    kernel, right = plan.kernel, product.right
    rows, depth = sizes.product(product.rows), sizes.product(product.depth)
    across = sizes.ceil_divide(product.columns, tile.width)
    weight_bytes = guess(byte_size(right.stream))
    tiles = _tiles_a_block(
        plan, tile, guess(depth), weight_bytes // max(1, guess(sizes.product(product.batch)))
    )
    blocks = sizes.ceil_divide(rows, tiles * tile.rows)
    extents = (*product.batch, blocks, across)
    prefetches = plan.knob("prefetch", weight_bytes > _PREFETCHED_BYTES, (False, True))
    decoded = scratch("decoded", tile.dtype, depth, tile.width)
    inline = has_light_epilogue(kernel)

    def body(e: Emitter, task: Size) -> None:
        *lead, block, panel = map(e.index, sizes.unravel(task, extents), extents)
        batch = tuple(lead)
        first, count = map(e.index, row_block(block, blocks, rows, tile))
        number = e.index(product.matrix(batch) * across + panel)

        def at(row: Size) -> Shape:
            return sizes.unravel(first + row, product.rows)

        def store(row: Size, sums: Row) -> None:
            def finish(within: Size, column: Size) -> None:
                e.store(*kernel.finish(product.index(batch, at(row), column), sums(within)))

            store_columns(e, tile, panel, product.columns, finish)

        def sweep(
            element: Callable[[Shape, Size], Expr], count: Size, tails: Sequence[int]
        ) -> None:
            prefetch = (
                next_panel(e, right.stream, number, count, depth, tile) if prefetches else None
            )
            operands = Operands(
                product.depth, lambda i, k: product.left(batch, at(i), k), element, prefetch
            )
            tile.sweep(e, count, operands, store, inline=inline, tails=tails)

        def from_memory(count: Size, tails: Sequence[int]) -> None:
            sweep(lambda k, column: right.element(number, k, column), count, tails)

        def from_scratch() -> None:
            with e.loops(product.depth[:-1]) as taps:
                for steps in tile.steps(e, product.depth[-1:]):
                    for k, column in ((taps + k, c) for k in steps for c in tile.columns()):
                        e.store(
                            decoded[sizes.ravel(k, product.depth), column],
                            right.element(number, k, column),
                        )
            sweep(lambda k, column: decoded[sizes.ravel(k, product.depth), column], count, tails)

        tails = possible_tails(rows, tile)
        if right.costly:
            e.choose([count - 2], from_scratch, lambda: from_memory(1, ()))
        else:
            from_memory(count, tails)

    matrices = sizes.product(product.batch)
    flops = (4 if tile.pairs else 2) * matrices * rows * depth * product.columns
    cycles = matrices * tile.cycles(rows, depth + 4, product.columns)
    plan.stages.append(Stage(sizes.product(extents), cycles, body, [decoded] * right.costly, flops))


def possible_tails(rows: Size, tile: Tile) -> range:
    """How many rows can be left after the whole tiles, from what divides their number."""
    constant = dict(sizes.terms(rows)).get((), 0)
    step = math.gcd(tile.rows, *(factor for monomial, factor in sizes.terms(rows) if monomial))
    return range(constant % step, tile.rows, step)


def next_panel(
    e: Emitter, stream: Buffer, panel: Size, rows: Size, depth: Size, tile: Tile
) -> Callable[[Size, Size], None]:
    """Spreads the reading of the next panel over all the tiles that use this one."""
    length = sizes.product(stream.shape[1:])
    pace = e.index(sizes.ceil_divide(length, depth * sizes.ceil_divide(rows, tile.rows)))
    start = (panel + 1) * length

    def prefetch(first: Size, step: Size) -> None:
        e.prefetch(stream, start + (first // tile.rows * depth + step) * pace)

    return prefetch


def _tiles_a_block(plan: Plan, tile: Tile, depth: int, weight_bytes: int) -> int:
    cache, tile_bytes = plan.target.cache_bytes, max(1, tile.rows * depth * tile.dtype.itemsize)
    if (
        weight_bytes <= cache // 2
    ):  # The weights stay near, so the rows can stay in the first level.
        tiles = min(max((16 << 10) // tile_bytes, 2), 8)
    else:
        tiles = min(max(cache * 5 // 8 // tile_bytes, 24), 48)
    return plan.knob("block_tiles", tiles, (1, 2, 4, 8, 16, 24, 32, 48, 96))

"""Runs a product as blocks of rows by panels of columns."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxkiln_passes.ir import primitives, sizes
from onnxkiln_passes.ir.dtypes import U8
from onnxkiln_passes.ir.expr import Expr, Formula, Load, Lookup, const, grid
from onnxkiln_passes.ir.graph import Node, Value
from onnxkiln_passes.ir.sizes import Counter, Quotient, Shape, Size
from onnxkiln_passes.ir.term import free_symbols, substitute, walk

from ..emitter import Emitter
from ..kernel import Kernel
from ..lanes import cost, counters_in, guess, is_dense, loads_in
from ..plan import Plan, Stage, byte_size, scratch
from .loops import fill
from .products import Product, conv_product, is_addressable, matmul_product, sole_anchor
from .split import Share, Split, next_panel
from .tile import Operands, Rows

_INLINED_COST = 12  # A longer epilogue runs in a loop over the tile's rows, to keep the code small.
_PREFETCHED_BYTES = 64 << 10
_LINE = 64

Left = Callable[[Size], Callable[[Shape], Expr]]  # By row within the block, then step.
Finish = Callable[[Size, Size, Size, Expr], tuple[Load, Expr]]  # By row, column in tile, column.


def matmul(plan: Plan) -> bool:
    if not (node := sole_anchor(plan, primitives.matmul)) or node.result.dtype.itemsize < 4:
        return False
    # A dot product for each result beats padding a few columns, or packing for a single row.
    (*_, rows, columns), b = node.result.shape, node.operands[1]
    rows = rows if b.rank > 2 else sizes.product(node.result.shape[:-1])
    few_rows = 0 if plan.kernel.is_constant(b) else sizes.less(rows, 3)
    if guess(columns) < 3 or few_rows == 1:
        return False
    symbol = sizes.as_symbol(columns)
    one_column = sizes.equal(columns, 1) if symbol and b.rank == 2 else 0
    whole = plan.kernel.formulas[plan.kernel.result]
    if symbol and one_column != 0:
        with plan.only_if(one_column):
            column = Formula(
                whole.dtype,
                substitute(whole.shape, {symbol: 1}),
                lambda i: substitute(whole.element(i), {symbol: 1}),
            )
            fill(plan, plan.kernel.output, column)
    if few_rows != 0:
        with plan.only_if(few_rows * (1 - one_column)):
            fill(plan, plan.kernel.output, whole)
    with plan.only_if((1 - few_rows) * (1 - one_column)):
        _add_stage(plan, matmul_product(plan, node))
    return True


def conv(plan: Plan) -> bool:
    if not (node := sole_anchor(plan, primitives.conv)) or node.result.dtype.itemsize < 4:
        return False
    *_, channels, filters = map(guess, node.operands[1].shape)
    columns = filters // node.attrs["groups"]
    if (columns < 4 and channels == 1 and filters > columns) or (columns < 3 and channels >= 8):
        return False
    _add_stage(plan, conv_product(plan, node))
    return True


def has_light_epilogue(kernel: Kernel, anchor: Node, until: Value) -> bool:
    total = scratch("sum", anchor.result.dtype, 1)[0]
    index, value = kernel.follow(anchor, grid(anchor.result.shape), total, until)
    return guess(cost(value)) <= _INLINED_COST and _is_linear(sizes.ravel(index, until.shape))


def _is_linear(address: Size) -> bool:
    """Whether loops step through `address` with no division or lookup."""
    costly = (term for term in walk(address) if isinstance(term, Quotient | Lookup))
    return not any(isinstance(symbol, Counter) for term in costly for symbol in term.free)


def has_dense_rows(source: Formula) -> bool:
    index = grid(source.shape)
    return all(
        is_dense(x, c) for x in loads_in(source.element(index)) for c in counters_in(index[-1:])
    )


class Multiplier:
    """Multiplies some rows by one panel."""

    def __init__(
        self, plan: Plan, product: Product, *, inline: bool, fetches_rows: bool = False
    ) -> None:
        self.fetches_rows = fetches_rows
        self.product, self.inline, self.depth = product, inline, sizes.product(product.depth)
        self.weight_bytes = guess(byte_size(product.right.stream))
        self.prefetches = plan.knob(
            "prefetch", self.weight_bytes > _PREFETCHED_BYTES, (False, True)
        )
        self.decoded = scratch("decoded", product.tile.dtype, self.depth, product.tile.width)
        self.scratch = [self.decoded] if product.right.costly else []

    def left_in_place(self, e: Emitter, batch: Shape, first: Size) -> Left:
        product = self.product

        def row(i: Size) -> Callable[[Shape], Expr]:
            index = sizes.unravel(first + i, product.rows)

            def load(k: Shape) -> Load:
                element = product.left[product.window(batch, index, k)]
                assert isinstance(element, Load)
                return element

            start = load((0,) * len(product.depth))
            if _is_linear(start.address):
                return load
            base = e.sealed(start.address) - start.address
            return lambda k: start.buffer[base + load(k).address]

        return row

    def emit(
        self,
        e: Emitter,
        batch: Shape,
        panel: Size,
        count: Size,
        counts: Size,
        left: Left,
        finish: Finish,
    ) -> None:
        """`count` rows, a number that differs from `counts` only by whole tiles."""
        product, tile = self.product, self.product.tile
        number = e.index(product.matrix(batch) * product.across + panel)

        def store(rows: Rows) -> None:
            def cells(columns: Sequence[tuple[Size, Size]]) -> None:
                e.store_all(
                    finish(row, j, column, sums(j)) for row, sums in rows for j, column in columns
                )

            tile.each_column(e, panel, product.columns, cells)

        def start_row(row: Size) -> Callable[[Shape], Expr]:
            """What the row's epilogue touches may be in another core's cache, so it is sent for."""
            if self.fetches_rows:
                for j in range(0, tile.width, _LINE // tile.dtype.itemsize):
                    place, value = finish(row, j, panel * tile.width + j, const(0, tile.dtype))
                    for load in (place, *loads_in(value)):
                        if load.free & free_symbols(row) and _is_linear(load.address):
                            e.prefetch(load.buffer, load.address, near=True, write=load is place)
            return left(row)

        def sweep(right: Callable[[Shape, Size], Expr], count: Size, counts: Size) -> None:
            ahead = (
                next_panel(e, product.right.stream, number, count, self.depth, tile)
                if self.prefetches
                else None
            )
            tile.sweep(
                e,
                count,
                counts,
                Operands(product.depth, start_row, right, ahead),
                store,
                inline=self.inline,
            )

        def packed(k: Shape, column: Size) -> Expr:
            return product.right.element(number, k, column)

        def decoded(k: Shape, column: Size) -> Load:
            return self.decoded[sizes.ravel(k, product.depth), column]

        def decode_first() -> None:
            for steps in tile.steps(e, product.depth):
                e.store_all((decoded(k, j), packed(k, j)) for k in steps for j in tile.columns())
            sweep(decoded, count, counts)

        if product.right.costly:
            e.choose([count - 2], decode_first, lambda: sweep(packed, 1, 1))
        else:
            sweep(packed, count, counts)


def _add_stage(plan: Plan, product: Product) -> None:
    kernel, tile, cache = plan.kernel, product.tile, plan.target.cache_bytes
    rows, depth, matrices = map(sizes.product, (product.rows, product.depth, product.batch))
    weight_bytes = guess(byte_size(product.right.stream)) // max(1, guess(matrices))
    # A left operand that must be computed is best computed by each task, just before its use.
    gathers = (
        (tile.pairs or not is_addressable(product.left))
        and not product.overlaps
        and has_dense_rows(product.left)
        and not (tile.pairs and product.left.shape[-1] % 2 != 0)
        and plan.knob("gather_rows", weight_bytes <= 8 * cache, (False, True))
    )
    if not gathers:
        product = product.with_addressable_left(plan)
    multiplier = Multiplier(
        plan,
        product,
        inline=has_light_epilogue(kernel, kernel.anchors[0], kernel.result),
        fetches_rows=plan.knob("fetch_rows", True, (False, True)),
    )
    tile_bytes = max(1, tile.rows * guess(depth) * tile.dtype.itemsize)
    near = weight_bytes <= cache // 2  # Then the rows can stay in the first-level cache.
    tiles = (
        min(max((16 << 10) // tile_bytes, 2), 8)
        if near
        else min(max(cache * 5 // 8 // tile_bytes, 16), 48)
    )
    most_rows = tile.rows * plan.knob("block_tiles", tiles, (1, 2, 4, 8, 16, 24, 32, 48, 96))
    fewest_rows = plan.knob("fewest_rows", 12 if near else 48, (12, 24, 48, 96, 192))
    far = weight_bytes > 4 * cache and not gathers
    split = Split(
        tile,
        product.batch,
        rows,
        product.across,
        most_rows,
        fewest_rows,
        single_panels=far,
        interleaved=kernel.anchors[0].op is primitives.conv
        and weight_bytes * guess(matrices) <= cache,
    )
    block, turn = scratch("block", tile.dtype, most_rows, depth), scratch("turn", U8, 1)

    def gather(e: Emitter, share: Share) -> Left:
        with e.loop(share.rows) as i, e.loops(product.depth[:-1]) as taps:
            row = tuple(
                map(e.index, sizes.unravel(share.first_row + i, product.rows), product.rows)
            )

            def copy(k: Size) -> None:
                c = tile.elements_of(k)
                value = product.left[product.window(share.batch, row, (*taps, c))]
                e.store(block[i, sizes.ravel((*taps, k), product.depth)], tile.joined(e, value, c))

            e.vectors(product.depth[-1], [tile.lanes], copy)
        return lambda i: lambda k: block[i, sizes.ravel(k, product.depth)]

    def body(e: Emitter, task: Size) -> None:
        share = split.share(e, task)
        left = (
            gather(e, share)
            if gathers
            else multiplier.left_in_place(e, share.batch, share.first_row)
        )

        def finish(i: Size, _: Size, column: Size, total: Expr) -> tuple[Load, Expr]:
            row = sizes.unravel(share.first_row + i, product.rows)
            return kernel.finish(product.index(share.batch, row, column), total)

        backwards: Size = 0
        if not near and not far:
            # Weights that a loop rereads, and that just overflow the cache, are mostly still there
            # if every other pass runs backwards. Whatever the scratch held, either order is right.
            e.store(turn[0], ~turn[0])
            backwards = e.read_index(turn[0] & 1) * sizes.less(share.rows, 2)
        with e.loop(share.panels) as step:
            offset = sizes.select(backwards, share.panels - 1 - step, step)
            panel = e.index(share.first_panel + offset, product.across)
            multiplier.emit(e, share.batch, panel, share.rows, rows, left, finish)

    flops = (4 if tile.pairs else 2) * matrices * rows * depth * product.columns
    cycles = matrices * tile.cycles(rows, depth + 4, product.columns)
    plan.stages.append(
        Stage(split.tasks, cycles, body, [turn, *multiplier.scratch, *[block] * gathers], flops)
    )

"""Panels of weights that stay narrow, as float16 or int4, and are decoded as they are used."""

from __future__ import annotations

from itertools import product

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.dtypes import I32, U8, Array
from onnxkiln_passes.ir.expr import Apply, Buffer, Expr, Formula, Load, Lookup, When, apply, grid
from onnxkiln_passes.ir.sizes import Counter, Shape, Size
from onnxkiln_passes.ir.term import replace, substitute, walk

from ...emitter import Emitter
from ...lanes import cost, guess, loads_in
from ...plan import Plan, byte_size
from ..tile import Tile
from .layout import Layout, Panels, arrange_panels


def decoded(plan: Plan, formula: Formula, layout: Layout, tile: Tile) -> Panels | None:
    """Weights that a formula widens, as from float16 or int4, stay narrow: its leaves pack."""
    index = grid(formula.shape)
    value, column = formula.element(index), sizes.as_symbol(index[-1])
    loads = list(loads_in(value))
    stored = sum(guess(byte_size(buffer)) for buffer in {load.buffer for load in loads})
    if (
        column is None
        or sizes.product(layout.batch) * layout.groups != 1
        or not 0 < 1.5 * stored < guess(sizes.product(formula.shape)) * formula.dtype.itemsize
        or any(isinstance(term, When | Lookup) for term in walk(value))
    ):
        return None
    columns, count = guess(layout.columns), sizes.ceil_divide(layout.columns, tile.width)
    places: dict[Load, tuple[int, Size]] = {}
    for load in (load for load in loads if column in load.free):
        inner = sizes.stride_of(load.address, column)
        if not isinstance(inner, int) or inner < 1 or load.buffer.shape[0] % (inner * columns) != 0:
            return None
        rest = substitute(load.address, {column: 0})
        if not sizes.at_most(within := rest % (inner * columns), inner - 1):
            return None
        places[load] = inner, rest // (inner * columns) * inner + within
    if len(places) != len(loads):
        return None
    params = {buffer: param for param, buffer in plan.kernel.inputs.items()}
    panel, lane = Counter("panel", count), Counter("column", tile.width)
    buffers: dict[tuple[Buffer, int], Buffer] = {}
    swaps: dict[Load, Load] = {}
    for load, (inner, position) in places.items():
        if (load.buffer, inner) not in buffers:
            shape = (count, load.buffer.shape[0] // columns, tile.width)
            buffers[load.buffer, inner] = plan.pack(
                params[load.buffer], load.dtype, shape, arrange_leaf, columns, inner, tile.width
            )
        swaps[load] = buffers[load.buffer, inner][panel.size, position, lane.size]
    value = _in_words(replace(value, swaps, lambda _: True))
    steps = [sizes.as_symbol(i) for i in index[len(layout.batch) : -1]]

    def element(at: Size, k: Shape, within: Size) -> Expr:
        known = {panel: at, lane: within, column: at * tile.width + within}
        result: Expr = substitute(value, known | {s: i for s, i in zip(steps, k) if s})
        return result

    largest = max(buffers.values(), key=lambda buffer: guess(byte_size(buffer)))

    def unpack(e: Emitter, at: Size, into: Buffer) -> None:
        for some in tile.steps(e, layout.depth):
            cells = product(some, tile.columns())
            e.store_all(
                (into[sizes.ravel(k, layout.depth), j], element(at, k, j)) for k, j in cells
            )

    return Panels(element, largest, unpack if guess(cost(value)) > 2 else None)


def _in_words(value: Expr) -> Expr:
    """Picks bit fields after widening their bytes, because vectors have no shift of bytes."""

    def widened(x: Expr) -> Expr:
        if isinstance(x, Apply) and x.name in ("and", "or", "shift_right"):
            return apply(x.name, *map(widened, x.operands))
        return x.astype(I32)

    if not isinstance(value, Apply):
        return value
    if value.name == "cast" and value.operands[0].dtype is U8:
        return widened(value.operands[0]).astype(value.dtype)
    return value.rebuild(value.name, value.dtype, tuple(map(_in_words, value.operands)))


def arrange_leaf(array: Array, columns: int, inner: int, width: int) -> Array:
    """`[outer, columns, inner]` as `[panels, outer * inner, width]`."""
    rows = array.reshape(-1, columns, inner).transpose(0, 2, 1).reshape(-1, columns)
    return arrange_panels(rows, (1, 1, len(rows), 1, columns), width, 1, rows.dtype.str)

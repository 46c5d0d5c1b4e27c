"""A product on NVIDIA's tensor cores, from 16-bit or TF32 operands into float32 sums.

Counted in 32-bit words, `mma.sync` has one layout for all three types: lane `4g + t` holds words
`t` and `t + 4` of rows `g` and `g + 8` on the left and of column `g` on the right, and the sums of
those two rows in columns `2t` and `2t + 1`.
"""

from __future__ import annotations

from itertools import product as pairs

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.dtypes import F32, U16, U32, DType
from onnxkiln_passes.ir.expr import Buffer, Expr, apply, const
from onnxkiln_passes.ir.sizes import Shape, Size

from ...forms import Form
from ...product import Product
from ..emitter import DeviceEmitter
from ..limits import WARP
from ..plan import GpuPlan, Grid
from .halves import row_scales
from .tiles import Tile, flops, tiles

_WARPS = (2, 2)  # Down and along a block.
_ROWS, _COLUMNS, _WORDS = 16, 8, 8  # Of one instruction.
_STAGED_WORDS = 16
_TF32_SPEED, _HALF_SPEED = 4, 6  # Estimates, which only rank the forms.
_PADDING = 4  # With it, the 32 words that a warp reads at once lie in 32 banks.


def _word(elements: list[Expr], dtype: DType) -> Expr:
    if dtype is F32:  # To the nearest TF32. With its low bits set, an infinity would be a NaN.
        (x,) = elements
        rounded = (x.bitcast(U32) + 0x1000) & 0xFFFFE000
        return apply("select", apply("isnan", x), const(0x7FC00000, U32), rounded)
    low, high = (x.astype(dtype).bitcast(U16).astype(U32) for x in elements)
    return low | high << 16


def tensor_core_grid(
    plan: GpuPlan, product: Product, active: Size, dtype: DType, columns: Buffer | None = None
) -> Grid:
    """With the scales of the `columns`, the rows are scaled too."""
    down = plan.knob("warp_rows", 2, (1, 2, 4))
    along = plan.knob("warp_columns", 4, (2, 4, 8))
    height, width = _WARPS[0] * down * _ROWS, _WARPS[1] * along * _COLUMNS
    threads, packing = _WARPS[0] * _WARPS[1] * WARP, 4 // dtype.itemsize

    def body(e: DeviceEmitter, block: Size, thread: Size) -> None:
        tile = Tile(e, product, block, height, width)
        warp_row, warp_column, g, t = e.unravel(thread, (*_WARPS, 8, 4))
        top, side_start = warp_row * down * _ROWS, warp_column * along * _COLUMNS
        staged = [e.shared(U32, lines, _STAGED_WORDS + _PADDING) for lines in (height, width)]
        rows = row_scales(e, tile, thread, threads) if columns else None
        sums = e.zeros(F32, down * along * 4)
        for stage in tile.stages(sums, _STAGED_WORDS * packing):
            for side, memory in enumerate(staged):
                for line, word in tile.shares(side, thread, threads, _STAGED_WORDS):
                    first = (stage * _STAGED_WORDS + word) * packing
                    elements = [tile.element(side, line, first + k) for k in range(packing)]
                    if rows and side == 0:
                        elements = [x * rows[line, 1] for x in elements]
                    e.store(memory[line, word], _word(elements, dtype))
            e.barrier()
            with e.loop(_STAGED_WORDS // _WORDS) as step:

                def fragment(side: int, start: Size, lines: tuple[int, ...]) -> list[Expr]:
                    places = pairs((0, 4), lines)
                    memory, word = staged[side], step * _WORDS + t
                    return [e.let(memory[start + g + line, word + w]) for w, line in places]

                left = [fragment(0, top + i * _ROWS, (0, 8)) for i in range(down)]
                right = [fragment(1, side_start + j * _COLUMNS, (0,)) for j in range(along)]
                for k, (a, b) in enumerate(pairs(left, right)):
                    e.call_updating(f"mma_{dtype.name}", sums[4 * k], a + b)
            e.barrier()

        def place(k: Size) -> Shape:
            i, j, lower, odd = sizes.unravel(k, (down, along, 2, 2))
            return top + i * _ROWS + lower * 8 + g, side_start + j * _COLUMNS + 2 * t + odd

        def unscale(total: Expr, line: Size, column: Size) -> Expr:
            return total * columns[column] * rows[line, 0] if rows and columns else total

        tile.store(plan, sums, place, unscale)

    blocks = sizes.product(tiles(product, height, width))
    optional = dtype is F32 and plan.form is not Form.TF32
    speed = _TF32_SPEED if dtype is F32 else _HALF_SPEED
    return Grid(blocks, body, active, threads, flops(product), optional or None, speed)

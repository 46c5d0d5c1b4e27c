"""Four-bit weights with a scale for each block, multiplied by a row with three operations each.

A word holds eight steps of a column. Each is masked where it lies, not shifted, so its sum comes
out 1, 16, 256 or 4096 times too large. That, the zero point and the scale are settled once a block.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np

from onnxkiln_passes.ir import primitives, quantization, sizes
from onnxkiln_passes.ir.dtypes import F32, I32, Array
from onnxkiln_passes.ir.expr import Expr, Load, const, reduce
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Counter, Shape, Size
from onnxkiln_passes.ir.term import substitute
from onnxkiln_passes.patterns import made_by

from ....emit.emitter import Emitter
from ....emit.formulas import loads_in
from ....emit.intrinsics import multiply_add
from ....emit.typical_sizes import guess
from ....kernel import Kernel
from ..tile import Tile
from .layout import arrange_leaf

IN_A_WORD, _IN_A_HALF = 8, 4
_AHEAD = 512  # In elements.


@dataclass(frozen=True)
class Nibbles:
    """A weight is `(level + offset) * scale`, all as formulas of the step `k`."""

    level: Expr
    source: Load  # Of the byte that holds the level.
    offset: Expr
    scale: Expr
    k: Counter
    block: int

    @staticmethod
    def of(kernel: Kernel, weights: Value, index: Shape) -> Nibbles | None:
        """For a matrix that the IR states to be of four-bit blocks, along its depth."""
        flip = made_by(weights, primitives.transpose)
        source = flip and made_by(flip.operands[0], quantization.dequantize_nibbles)
        if not source or not isinstance(k := sizes.as_symbol(index[0]), Counter):
            return None
        size = source.attrs["block"]
        block = next((n for n in (32, 16) if size % n == k.extent % n == 0), None)
        packed, centers, scales = kernel.operands(source)
        parts = quantization.nibble_parts(packed, centers, scales, size, index[::-1])
        byte, level, center, scale = parts
        if not block or not isinstance(byte, Load):
            return None
        in_order = byte.address == substitute(byte.address, {k: 0}) + k.size // 2
        return Nibbles(level, byte, -center, scale, k, block) if in_order else None

    def level_in(self, word: Expr) -> Expr:
        return ((word >> const(4 * (self.k.size % IN_A_WORD), I32)) & 15).astype(F32)

    def dot(
        self,
        e: Emitter,
        tile: Tile,
        row: Callable[[Shape], Expr],
        read: Callable[[Expr, Size, Size], Expr],
    ) -> Callable[[Size], Expr]:
        """A row's sums by column. `read` gives a part at a step and column, `source` as a word."""
        totals, parts = e.local(F32, tile.width), e.local(F32, _IN_A_HALF, tile.width)
        for j in tile.columns():
            e.store(totals[j], const(0, F32))
        # The row's sums come first, so that no block waits for its own.
        wholes = e.local(F32, count := guess(self.k.extent) // self.block)
        with e.loop(count) as block:
            whole = reduce("add", [self.block], (), lambda i: row((block * self.block + i[0],)))
            e.store(wholes[block], whole)
        with e.loop(count) as block:
            start = block * self.block
            for step, j in product(range(0, self.block, IN_A_WORD), tile.lines()):
                for load in loads_in(
                    read(self.scale * self.level if step == 0 else self.level, start + step, j)
                ):
                    e.prefetch(load.buffer, load.address + _AHEAD, near=True)
            for step in range(self.block):
                a, (half, place) = e.let(row((start + step,))), divmod(step % IN_A_WORD, _IN_A_HALF)
                for j in tile.columns():
                    bits = read(self.source, start + step, j) >> 16 * half
                    level, part = (bits & 15 << 4 * place).astype(F32), parts[place, j]
                    e.store(part, a * level if step < _IN_A_HALF else multiply_add(a, level, part))
            for j in tile.columns():
                low, high = (multiply_add(parts[p + 1, j], 1 / 16, parts[p, j]) for p in (0, 2))
                shifted = multiply_add(read(self.offset, start, j), wholes[block], low)
                total = multiply_add(high, 1 / 256, shifted)
                e.store(totals[j], multiply_add(total, read(self.scale, start, j), totals[j]))
        return totals.__getitem__


def arrange_words(array: Array, columns: int, inner: int, width: int) -> Array:
    return arrange_leaf(np.ascontiguousarray(array).ravel().view(np.int32), columns, inner, width)

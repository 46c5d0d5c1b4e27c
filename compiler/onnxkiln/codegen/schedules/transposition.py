"""Transposes a block of memory in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxkiln_passes.ir.expr import Expr
from onnxkiln_passes.ir.sizes import Size

from ..emitter import Emitter
from ..lanes import lanes_in


def transposed(e: Emitter, rows: Sequence[Expr]) -> list[Expr]:
    """The columns of a square of vectors, by swapping ever larger blocks across the diagonal."""
    count, vectors = len(rows), list(map(e.let, rows))
    for block in (1 << bit for bit in range(count.bit_length() - 1)):
        low = [count + k - block if k & block else k for k in range(count)]
        for i in (i for i in range(count) if not i & block):
            pair = vectors[i], vectors[i + block]
            vectors[i], vectors[i + block] = (
                e.permute(pair, [k + s for k in low]) for s in (0, block)
            )
    return vectors


def copy_across(
    e: Emitter,
    rows: Size,
    columns: Size,
    lanes: int,
    load: Callable[[Size, Size], Expr],
    store: Callable[[Size, Size, Expr], None],
) -> None:
    """Loads `(row, vector of columns)`, and stores `(vector of rows, column)`."""
    lane, whole_rows, whole_columns = lanes_in(lanes), rows // lanes, columns // lanes
    with e.loop(whole_rows) as i:
        with e.loop(whole_columns) as j:
            square = [load(i * lanes + k, j * lanes + lane) for k in range(lanes)]
            for k, vector in enumerate(transposed(e, square)):
                store(i * lanes + lane, j * lanes + k, vector)
        if columns % lanes != 0:
            with e.loop(columns % lanes) as k:
                place = i * lanes + lane, whole_columns * lanes + k
                store(*place, load(*place))
    if rows % lanes != 0:
        with e.loop(rows % lanes) as k:
            row = whole_rows * lanes + k
            e.vectors(columns, [lanes], lambda column: store(row, column, load(row, column)))

"""The narrow multiplies of Arm."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from onnxkiln_passes.ir.dtypes import BF16, F16, F32, I8, I32, U16, Array, DType
from onnxkiln_passes.ir.expr import Expr

from ..emit.emitter import Emitter
from ..emit.intrinsics import intrinsic
from .instruction import Instruction, Issue, Sums, outer_product


def _sdot(left: Expr, right: Expr, total: Expr, _: int) -> Expr:
    return intrinsic("aarch64.neon.sdot", I32, (total, I32), (left, I8), (right, I8))


def _fmla(left: Expr, right: Expr, total: Expr, _: int) -> Expr:
    """A word keeps two float16 sums: of its even and of its odd products."""
    return intrinsic("fma", F16, (left, F16), (right, F16), (total, F16))


def _add_halves(word: Expr) -> Expr:
    even, odd = (half.astype(U16).bitcast(F16).astype(F32) for half in (word, word >> 16))
    return even + odd


def _matrix_product(name: str, factors: DType, sums: DType, e: Emitter, issue: Issue) -> None:
    """Multiplies two rows by two columns, two words deep, so a vector holds a square of sums."""
    halves = issue.right(0), issue.right(1)
    for top in range(0, len(issue.sums), 2):
        rows = e.permute([issue.left_steps(top), issue.left_steps(top + 1)], range(4))
        for vectors, totals in zip(halves, issue.sums[top : top + 2]):
            for columns, total in zip(vectors, totals):
                operands = (total, sums), (rows, factors), (columns, factors)
                e.store(total, intrinsic(f"aarch64.neon.{name}", sums, *operands))


def _pair_columns(weights: Array) -> Array:
    """Two steps of four columns become two vectors, each with both steps of two columns."""
    steps, width, depth = weights.shape
    split = weights.reshape(steps // 2, 2, width // 4, 2, 2, depth)
    return split.transpose(0, 3, 2, 4, 1, 5).reshape(weights.shape)


def _swap_squares(e: Emitter, sums: Sums) -> None:
    """Turns two rows of four sums into two squares, or back."""
    for upper, lower in zip(sums[::2], sums[1::2]):
        for pair in zip(upper, lower):
            swapped = [e.permute(pair, lanes) for lanes in ([0, 1, 4, 5], [2, 3, 6, 7])]
            e.store_all(zip(pair, swapped))


SDOT = Instruction(
    "sdot",
    outer_product(_sdot),
    frozenset({"dotprod"}),
    left=I8,
    right=I8,
    sums=I32,
    depth=4,
    time=0.375,
)
SMMLA = Instruction(
    "smmla",
    partial(_matrix_product, "smmla", I8, I32),
    frozenset({"dotprod", "i8mm"}),
    left=I8,
    right=I8,
    sums=I32,
    depth=4,
    steps=2,
    rows=2,
    time=0.1875,
    spare_registers=2,
    registers_a_vector=2,
    pack=_pair_columns,
    shuffle_sums=_swap_squares,
    one_step=SDOT,
)
BFMMLA = replace(
    SMMLA,
    name="bfmmla",
    emit=partial(_matrix_product, "bfmmla", BF16, F32),
    features=frozenset({"bf16"}),
    left=BF16,
    right=BF16,
    sums=F32,
    depth=2,
    time=0.375,
    to_float=lambda word: word.bitcast(F32),
    one_step=None,
)
FMLA = Instruction(
    "fmla",
    outer_product(_fmla),
    frozenset({"fullfp16"}),
    left=F16,
    right=F16,
    sums=F16,
    depth=2,
    time=0.75,
    to_float=_add_halves,
)
INSTRUCTIONS = (SDOT, SMMLA, BFMMLA, FMLA)

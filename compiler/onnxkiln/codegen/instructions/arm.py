"""The integer multiplies of Arm."""

from __future__ import annotations

from onnxkiln_passes.ir.dtypes import I8, I32
from onnxkiln_passes.ir.expr import Expr

from ..emit.intrinsics import intrinsic
from .instruction import Instruction, outer_product


def _sdot(left: Expr, right: Expr, total: Expr, _: int) -> Expr:
    return intrinsic("aarch64.neon.sdot", I32, (total, I32), (left, I8), (right, I8))


SDOT = Instruction(
    "sdot",
    outer_product(_sdot),
    frozenset({"dotprod"}),
    left=I8,
    right=I8,
    sums=I32,
    depth=4,
    time=0.5,
)
INSTRUCTIONS = (SDOT,)

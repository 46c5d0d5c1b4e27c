"""What every processor can do."""

from __future__ import annotations

from onnxkiln_passes.ir.dtypes import I16, I32

from ..emit.intrinsics import multiply_add, raw
from .instruction import Instruction, outer_product

MULTIPLY_ADD = Instruction(
    "multiply_add",
    outer_product(lambda left, right, total, _: multiply_add(left, right, total)),
    time=1.5,
    unroll=4,
)
PAIRS = Instruction(
    "pairs",
    outer_product(lambda left, right, total, _: total + raw("dot_pairs", left, right)),
    left=I16,
    right=I16,
    sums=I32,
    depth=2,
    time=2,
    spare_registers=2,
    needs_prefetch=False,
)
INSTRUCTIONS = (MULTIPLY_ADD, PAIRS)

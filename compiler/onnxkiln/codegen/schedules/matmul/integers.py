"""How a product of integers is multiplied: as pairs of int16, or as fours of bytes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.dtypes import I8, I16, U8, DType
from onnxkiln_passes.ir.expr import Apply, Const, Expr, Formula, When, const, grid
from onnxkiln_passes.ir.graph import Node
from onnxkiln_passes.ir.sizes import Counter

from ...emit.lanes import guess
from ...instructions.byte_sums import STEP_TIMES
from ...plan import Plan
from ...target import ARM


@dataclass(frozen=True)
class Bytes:
    """The left operand plus `offset` is a byte. Each sum starts by taking back what that adds."""

    dtype: DType
    offset: Expr
    group: int  # How many steps are added up in 16 bits, or 0 if the CPU widens each.

    @property
    def time(self) -> float:
        """Against that of pairs."""
        return STEP_TIMES[self.group] if self.group else 0.5

    def of(self, left: Formula) -> Formula:
        return Formula(
            self.dtype, left.shape, lambda i: (left.element(i) + self.offset).astype(self.dtype)
        )


def as_bytes(plan: Plan, node: Node) -> Bytes | None:
    kernel, target = plan.kernel, plan.target
    left = kernel.operands(node)[0]
    if kernel.byte_group is None or (offset := _offset(left.element(grid(left.shape)))) is None:
        return None
    dtype, group = I8 if target.triple == ARM else U8, 0
    if not target.sums_bytes:
        # A wider step more often holds a large weight.
        group = kernel.byte_group // max(1, target.lanes() // 8)
        if not group or "ssse3" not in target.features:
            return None
        group = math.gcd(group, guess(sizes.ceil_divide(node.operands[1].shape[-2], 4)))
    return Bytes(dtype, offset + dtype.limits[0], group)


def _offset(value: Expr) -> Expr | None:
    """One number that brings every element, and a padding of zeros, into 0 to 255."""
    low, high = span(value)
    if max(high, 0) - min(low, 0) <= 255:
        return const(-min(low, 0), I16)
    match value:
        case When(_, inside, outside) if span(outside) == (0, 0):
            return _offset(inside)
        case Apply("sub", _, (level, zero)) if not any(isinstance(s, Counter) for s in zero.free):
            ends = (*span(level), *span(zero))
            return zero - min(ends) if max(ends) - min(ends) <= 255 else None
    return None


def span(value: Expr) -> tuple[float, float]:
    """Bounds on an integer, from the types that it is made of."""
    low, high = limits = value.dtype.limits
    match value:
        case Const():
            low = high = value.array.item()
        case When(_, inside, outside):
            low, high = (
                pick(*ends) for pick, ends in zip((min, max), zip(span(inside), span(outside)))
            )
        case Apply("cast", _, (source,)):
            low, high = span(source)
        case Apply("sub", _, (a, b)):
            low, high = (x - y for x, y in zip(span(a), reversed(span(b))))
    return (low, high) if limits[0] <= low <= high <= limits[1] else limits


def magnitude(value: Expr) -> float:
    return max(map(abs, span(value)))

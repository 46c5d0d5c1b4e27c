"""What the schedules take a size to be, to choose between plans, when only a run knows it."""

from __future__ import annotations

from onnxkiln_passes.ir.sizes import Size
from onnxkiln_passes.ir.term import substitute

# An input that the model shrinks to almost nothing, as it would audio, must be a larger one.
_TYPICAL_SIZES, _ALMOST_NOTHING = (64, 1 << 10, 1 << 14, 1 << 18), 4


def guess(size: Size) -> int:
    if isinstance(size, int):
        return max(size, 0)
    for typical in _TYPICAL_SIZES:
        value: int = substitute(size, dict.fromkeys(size.free, typical))
        if value > _ALMOST_NOTHING:
            break
    return max(value, 0)

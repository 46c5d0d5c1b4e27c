"""What the schedules take a size to be, to choose between plans, when only a run knows it."""

from __future__ import annotations

from collections.abc import Sequence

from onnxkiln_passes.ir.sizes import Size
from onnxkiln_passes.ir.term import free_symbols, substitute

# An input that the model shrinks to almost nothing, as it would audio, must be a larger one.
_TYPICAL_SIZES, _ALMOST_NOTHING = (64, 1 << 10, 1 << 14, 1 << 18), 4
_IMAGE_SIDE, _SHORTEST_SIDE, _MAP_POSITIONS = 384, 8, 1024


def guess(size: Size) -> int:
    if isinstance(size, int):
        return max(size, 0)
    for typical in _TYPICAL_SIZES:
        if (value := _if_inputs_are(typical, size)) > _ALMOST_NOTHING:
            break
    return max(value, 0)


def guess_sides(space: Sequence[Size]) -> list[int]:
    """Of a feature map. A free side is a moderate one, or less if the model shrinks it that far."""
    rank = max(1, sum(size != 1 for size in space))
    longest = round(_MAP_POSITIONS ** (1 / rank))

    def side(size: Size) -> int:
        if isinstance(size, int):
            return size
        shrunk = max(_if_inputs_are(_IMAGE_SIDE, size), _SHORTEST_SIDE)
        return longest if rank == 1 else min(shrunk, longest)

    return list(map(side, space))


def _if_inputs_are(length: int, size: Size) -> int:
    value: int = substitute(size, dict.fromkeys(free_symbols(size), length))
    return value

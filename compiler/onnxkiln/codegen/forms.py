"""The forms of a float32 kernel, which trade accuracy for speed.

A fused node asks for one by its attribute `form`. A schedule that has no such form ignores it.
"""

from __future__ import annotations

from enum import StrEnum


class Form(StrEnum):
    FLOAT32 = "float32"

    # Only the weights are rounded.
    FLOAT16_WEIGHTS = "float16-weights"
    INT8_WEIGHTS = "int8-weights"
    INT4_WEIGHTS = "int4-weights"

    # Both factors of each product are.
    INT16 = "int16"
    INT8 = "int8"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    TF32 = "tf32"

    @property
    def label(self) -> str:
        """Empty for a kernel that computes as the model is written, in whatever type."""
        return "" if self is Form.FLOAT32 else self.value

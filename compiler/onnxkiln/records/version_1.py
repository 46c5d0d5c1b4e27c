"""Version 1 names a whole kernel, so its records apply only while that kernel is unchanged."""

from __future__ import annotations

import hashlib

from onnxkiln.codegen.kernel import Kernel
from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.sizes import Size


def kernel_digest(kernel: Kernel) -> str:
    """It stands where later versions have the problem."""
    return hashlib.sha256(repr((kernel.outline,)).encode()).hexdigest()[:32]


def kernel_size(kernel: Kernel) -> Size:
    """Unlike a problem's size, this counts what fused nodes read."""
    operands = [x for x in kernel.body.params if x not in kernel.constants]
    return sizes.total(x.count for x in (*operands, *kernel.body.results))

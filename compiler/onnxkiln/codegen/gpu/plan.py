"""What a GPU schedule makes of a kernel: grids of threads, launched in order."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from onnxkiln_passes.fuse import VIEWS
from onnxkiln_passes.ir import primitives
from onnxkiln_passes.ir.dtypes import DType
from onnxkiln_passes.ir.expr import Formula
from onnxkiln_passes.ir.graph import Node, Value
from onnxkiln_passes.ir.sizes import Size

from ..kernel import Kernel, flat
from ..plan import Plan
from ..target import Target

if TYPE_CHECKING:
    from .emitter import DeviceEmitter

THREADS = 256  # In a block: the most that every WebGPU adapter allows.
WARP = 32


class Unfit(Exception):
    """The device cannot run a kernel exactly, or only very slowly. It becomes a CPU step."""


@dataclass(frozen=True)
class Grid:
    blocks: Size
    body: Callable[[DeviceEmitter, Size, Size], None]  # By block and thread.
    active: Size = 1  # Whether it is launched at all.
    threads: int = THREADS
    flops: Size = 0
    tf32: bool | None = None  # If set, it runs only when the session's use_tf32 is the same.


class GpuPlan(Plan):
    def __init__(
        self,
        kernel: Kernel,
        host: Target,
        chosen: Mapping[str, object],
        *,
        tensor_cores: bool,
        half: DType | None,
    ) -> None:
        """`half` is the 16-bit type in which the model states this kernel's product, if any."""
        super().__init__(kernel, host, chosen)
        self.tensor_cores, self.half = tensor_cores, half
        self.grids: list[Grid] = []
        self._operands: dict[Node, list[Formula]] = {}

    def operands(self, node: Node) -> list[Formula]:
        """As the kernel's, but a product's weights are laid out when the artifact is written."""
        if node not in self._operands:
            self._operands[node] = operands = self.kernel.operands(node)
            if node.op in (primitives.matmul, primitives.conv):
                operands[1] = self._laid_out(node.operands[1]) or operands[1]
        return self._operands[node]

    def _laid_out(self, weights: Value) -> Formula | None:
        stored, steps = weights, []
        while (node := stored.producer) and _moves_or_casts(node):
            steps.append(node.op)
            stored = node.operands[0]
        # Quantised weights are decoded as they are read, so that they stay small.
        if node or primitives.transpose not in steps or not self.kernel.is_constant(weights):
            return None
        narrow = min(stored.dtype, weights.dtype, key=lambda dtype: dtype.itemsize)
        if narrow.storage.kind != "f" or steps.count(primitives.elementwise) > 1:
            return None
        packed = self.pack(weights, narrow, [weights.count], np.asarray, narrow.storage)
        source = flat(packed, weights.shape)
        return Formula(weights.dtype, weights.shape, lambda i: source[i].astype(weights.dtype))


def _moves_or_casts(node: Node) -> bool:
    return node.op in (*VIEWS, primitives.transpose) or node.attrs.get("fn") == "cast"

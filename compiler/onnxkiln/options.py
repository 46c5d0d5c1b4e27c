"""Everything that decides what a compile produces."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxkiln_runtime.errors import OnnxKilnError

TARGETS = ("cpu", "cuda", "webgpu")


@dataclass(frozen=True)
class CompileOptions:
    target: str = "cpu"
    cpu: str | None = None  # An LLVM CPU name or an architecture. None is this machine.
    gpu_arch: str | None = None
    dims: Mapping[str, int] = field(default_factory=dict)  # Fixed sizes, by name.
    strict_dims: bool = True  # Refuse a name in `dims` that no input has.
    denotations: Mapping[str, int] = field(default_factory=dict)  # Fixed sizes, by denotation.
    opt_level: int = 3
    records: str | os.PathLike[str] | None = None
    dump_ir: str | os.PathLike[str] | None = None
    keep: Sequence[str] = ()  # Inner tensors to expose as outputs.
    mem_pattern: bool = True  # Reuse a tensor's memory after its last use.
    parallel: bool = False  # Run independent branches at once.
    custom_ops: Sequence[Any] = ()

    def __post_init__(self) -> None:
        if self.target not in TARGETS:
            raise OnnxKilnError(f"unknown target {self.target!r}: use {', '.join(TARGETS)}")
        if self.gpu_arch is not None and self.target != "cuda":
            raise OnnxKilnError(f"a GPU architecture is for the target cuda, not {self.target}")
        if self.opt_level not in range(4):
            raise OnnxKilnError(f"the optimisation level is 0 to 3, not {self.opt_level!r}")
        for name, size in (*self.dims.items(), *self.denotations.items()):
            if not isinstance(size, int) or size < 0:
                raise OnnxKilnError(f"size {name!r} must be a whole number, not {size!r}")

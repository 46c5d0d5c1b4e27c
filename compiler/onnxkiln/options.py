"""Everything that decides what a compile produces."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxkiln_runtime.errors import InvalidArgument
from onnxkiln_runtime.format.manifest import MOST_AXES, TARGETS


@dataclass(frozen=True)
class CompileOptions:
    target: str = "cpu"
    cpu: str | None = None  # An LLVM CPU name or an architecture. None is this machine.
    gpu_arch: str | None = None
    # By input. A size is a number, a name, or None for any.
    shapes: Mapping[str, Sequence[int | str | None]] = field(default_factory=dict)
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
            raise InvalidArgument(f"unknown target {self.target!r}: use {', '.join(TARGETS)}")
        if self.gpu_arch is not None and self.target != "cuda":
            raise InvalidArgument(f"a GPU architecture is for the target cuda, not {self.target}")
        if self.opt_level not in range(4):
            raise InvalidArgument(f"the optimisation level is 0 to 3, not {self.opt_level!r}")
        for name, size in (*self.dims.items(), *self.denotations.items()):
            if not _is_size(size):
                raise InvalidArgument(f"size {name!r} must be a whole number, not {size!r}")
        for name, shape in self.shapes.items():
            listed = isinstance(shape, list | tuple) and len(shape) <= MOST_AXES
            if not listed or not all(isinstance(n, str | None) or _is_size(n) for n in shape):
                raise InvalidArgument(
                    f"the shape of {name!r} must be a list of up to {MOST_AXES} whole numbers, "
                    f"names or None, not {shape!r}"
                )


def _is_size(size: object) -> bool:
    return isinstance(size, int) and 0 <= size < 2**63

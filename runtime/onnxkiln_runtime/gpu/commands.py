"""What a GPU artifact tells the runtime. The compiler writes it, so it is part of the format.

Host code appends int64 commands to a queue. Its `upload` and `download` steps call back with
`(queue, queued bytes, tensor, host address, bytes, output)`, and the queue is then empty. A tensor
is a number; a negative one is the complement of a position in the manifest's list of weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from ..format import abi

NO_OUTPUT = -1


class Command(IntEnum):
    ALLOCATE = 0  # tensor, bytes
    RELEASE = 1  # tensor
    LAUNCH = 2  # step, function, blocks, flops, then the function's tensors and sizes


class Fault(IntEnum):
    """A kernel leaves the complement of `8 * step + fault` in the status word."""

    BAD_INDEX = abi.FAILED_INDEX
    DIVISION_BY_ZERO = abi.FAILED_DIVISION
    OVERFLOW = 3
    CUT_SHORT = 4


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A GPU function."""

    name: str
    threads: int
    item_bytes: Sequence[int]  # Of each tensor's elements.
    written: Sequence[bool]
    size_types: str  # As `struct` spells them.
    may_fail: bool
    tf32: bool | None  # If set, it runs only when the session's use_tf32 is the same.
    # Offset among the weights, bytes and CRC-32: of the WGSL, or of the cubin and then the PTX.
    code: Sequence[Sequence[int]] = ()

"""Memory that is known by its address."""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np


class ProcessLocal:
    """An object that holds addresses, which a copy would outlive or take to another process."""

    def __getstate__(self) -> NoReturn:
        raise TypeError(f"cannot pickle or copy {type(self).__name__!r} object")


def address_of(array: np.ndarray[Any, Any]) -> int:
    """Read where NumPy's ABI has it, which is ten times quicker than asking."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def view(
    address: int, dtype: np.dtype[Any], shape: Sequence[int], owner: object = None
) -> np.ndarray[Any, Any]:
    """An array over memory that `owner`, or someone else, keeps alive."""
    memory: Any = _Memory.from_address(address or 1)
    memory.owner = owner
    return np.ndarray(shape, dtype, memory)


class _Memory(ctypes.Array[ctypes.c_char]):
    _type_, _length_ = ctypes.c_char, sys.maxsize
    owner: object


def when_collected(owner: object, function: Callable[..., object], *arguments: object) -> None:
    # At exit a daemon thread may still be running, so all is left to the operating system.
    weakref.finalize(owner, function, *arguments).atexit = False

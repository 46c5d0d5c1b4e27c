"""Memory that is known by its address."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np


class ProcessLocal:
    """An object that holds addresses, which a copy would outlive or take to another process."""

    def __getstate__(self) -> NoReturn:
        raise TypeError(f"cannot pickle or copy {type(self).__name__!r} object")


def address_of(array: np.ndarray[Any, Any]) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def view(
    address: int, dtype: np.dtype[Any], shape: Sequence[int], owner: object = None
) -> np.ndarray[Any, Any]:
    """An array over memory that `owner`, or someone else, keeps alive."""
    memory = {"version": 3, "data": (address or 1, False), "shape": tuple(shape)}
    holder = _Memory(memory | {"typestr": f"|V{dtype.itemsize}"}, owner)
    return np.asarray(holder).view(dtype)


class _Memory:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


def when_collected(owner: object, function: Callable[..., object], *arguments: object) -> None:
    # At exit a daemon thread may still be running, so all is left to the operating system.
    weakref.finalize(owner, function, *arguments).atexit = False

"""Files in memory. Unlike `mmap`'s, these hold no descriptor, and outlast the file's truncation."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Iterator
from ctypes import c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

import numpy as np

from ..execution.native import address_of, libc, view, when_collected

PAGE, HUGE_PAGE = 4096, 2 << 20
# Copying this much is quick, and a private copy needs no watching.
MOST_COPIED_BYTES = 4 << 20

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

_MAP_FAILED, _MAP_FIXED, _SIGBUS, _SA_SIGINFO = c_void_p(-1).value, 0x10, 7, 4
_mmap = ctypes.CFUNCTYPE(
    c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_int64, use_errno=True
)(("mmap", libc))
_munmap = ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t)(("munmap", libc))
_madvise = ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t, c_int)(("madvise", libc))

_mappings: set[range] = set()  # The addresses of each.


def load(path: str | os.PathLike[str]) -> memoryview:
    """A file's bytes, from the start of a page: copied if they are few, and otherwise mapped."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > MOST_COPIED_BYTES:
            mapping = _Mapping(file.fileno(), size)
            return view(mapping.address, np.dtype(np.uint8), (size,), mapping).data.toreadonly()
        pages = private_pages(size)
        return pages[: file.readinto(pages)]


def private_pages(size: int) -> memoryview:
    pages = memoryview(mmap.mmap(-1, size or 1, mmap.MAP_PRIVATE))[:size]
    _prefer_huge_pages(start_of(pages), size)
    return pages


def start_of(content: memoryview) -> int:
    return address_of(np.frombuffer(content, np.uint8))


def is_mapped(content: memoryview) -> bool:
    return _mapping_at(start_of(content)) is not None


def blocks(content: memoryview, size: int = HUGE_PAGE) -> Iterator[Bytes]:
    """`content` in pieces. Mapped ones leave the resident set once they have been read."""
    array, start = np.frombuffer(content, np.uint8), start_of(content)
    mapping = _mapping_at(start)
    for offset in range(0, len(array), size):
        yield array[offset : offset + size]
        if mapping:
            # Whole huge pages, since dropping part of one would fault it in twice.
            begin = max(_round_down(start + offset, HUGE_PAGE), mapping.start)
            is_last = offset + size >= len(array)
            end = mapping.stop if is_last else _round_down(start + offset + size, HUGE_PAGE)
            _madvise(begin, max(end - begin, 0), mmap.MADV_DONTNEED)


def _round_down(address: int, unit: int) -> int:
    return address - address % unit


def _prefer_huge_pages(address: int, size: int) -> None:
    if size >= 4 * HUGE_PAGE:
        _madvise(address, size, mmap.MADV_HUGEPAGE)


def _mapping_at(address: int) -> range | None:
    return next((addresses for addresses in _mappings.copy() if address in addresses), None)


class _Mapping:
    def __init__(self, descriptor: int, size: int) -> None:
        _catch_bus_errors()
        self.address = _mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if self.address == _MAP_FAILED:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        _mappings.add(addresses := range(self.address, self.address + size))
        when_collected(self, _unmap, addresses)
        _prefer_huge_pages(self.address, size)


def _unmap(addresses: range) -> None:
    _mappings.remove(addresses)
    _munmap(addresses.start, len(addresses))


class _Action(ctypes.Structure):
    _fields_ = (
        *(("handler", c_void_p), ("mask", c_int64 * 16)),
        *(("flags", c_int), ("restorer", c_void_p)),
    )


class _Fault(ctypes.Structure):
    _fields_ = (("signal", c_int), ("errno", c_int), ("code", c_int), ("address", c_size_t))


_earlier_action = _Action()


def _on_bus_error(number: int, details: int, _: int) -> None:
    """Turns a mapping whose file was cut short into zeros. Any other cause is not ours.

    Python may run here, because such a fault stops only code that was reading the mapping.
    """
    fault = _Fault.from_address(details)
    was_sent = fault.code <= 0
    if not was_sent and (mapping := _mapping_at(fault.address)):
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        if _mmap(mapping.start, len(mapping), mmap.PROT_READ, flags, -1, 0) != _MAP_FAILED:
            return
    libc.sigaction(number, ctypes.byref(_earlier_action), None)
    if was_sent:  # A fault happens again by itself.
        os.kill(os.getpid(), number)


_HANDLER = ctypes.CFUNCTYPE(None, c_int, c_void_p, c_void_p)(_on_bus_error)


@cache
def _catch_bus_errors() -> None:
    action = _Action(handler=ctypes.cast(_HANDLER, c_void_p), flags=_SA_SIGINFO)
    libc.sigaction(_SIGBUS, ctypes.byref(action), ctypes.byref(earlier := _Action()))
    if earlier.handler != action.handler:  # Two threads may come here at once.
        ctypes.pointer(_earlier_action)[0] = earlier

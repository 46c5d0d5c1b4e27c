"""Notices that the file behind mapped weights was written to, in time to refuse a run's result."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from typing import Any

from ..errors import InvalidArtifact

# os.stat would give up the interpreter lock, which a busy program is slow to hand back.
_statx = ctypes.pythonapi.statx
_AT_FDCWD, _AT_STATX_DONT_SYNC, _STATX_INO_MTIME = -100, 0x4000, 0x140
_Status = ctypes.c_int64 * 32
_INODE, _SECONDS, _NANOSECONDS = 4, 14, 15


class Watch:
    def __init__(self, path: str, header: memoryview, is_intact: Callable[[], bool]) -> None:
        """`header` lies before the weights and holds their CRC, so a copy reaches it first."""
        self._path = os.fsencode(os.path.abspath(path))
        self._inode, self._modified = self._stamp()
        self._header, self._known_header, self._is_intact = header, bytes(header), is_intact

    def around(self, run: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def watched(feed: Any) -> Any:
            self.check()
            outputs = run(feed)
            self._check_header()
            return outputs

        return watched

    def check(self) -> None:
        self._check_header()
        inode, modified = self._stamp()
        # A file that was renamed over ours leaves it whole, and so may a mere `touch`.
        if modified != self._modified and inode == self._inode:
            if not self._is_intact():
                raise self._overwritten()
            self._modified = modified

    def _check_header(self) -> None:
        if self._header.tobytes() != self._known_header:
            raise self._overwritten()

    def _stamp(self) -> tuple[int, tuple[int, int]]:
        """Zeros if the file is gone."""
        status = _Status()
        _statx(_AT_FDCWD, self._path, _AT_STATX_DONT_SYNC, _STATX_INO_MTIME, status)
        return status[_INODE], (status[_SECONDS], status[_NANOSECONDS])

    def _overwritten(self) -> InvalidArtifact:
        return InvalidArtifact(
            f"{os.fsdecode(self._path)} was overwritten while it was open. Open it again. "
            "To update an artifact that is in use, rename a new file over it."
        )

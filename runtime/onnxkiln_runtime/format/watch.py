"""Notices that the file behind mapped weights was written to, in time to refuse a run's result."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from .. import system
from ..errors import InvalidArtifact


class Watch:
    def __init__(self, path: str, header: memoryview, is_intact: Callable[[], bool]) -> None:
        """`header` lies before the weights and holds their CRC, so a copy reaches it first."""
        self._path = os.fsencode(os.path.abspath(path))
        self._inode, self._modified = system.current.file_stamp(self._path)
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
        inode, modified = system.current.file_stamp(self._path)
        # A file that was renamed over ours leaves it whole, and so may a mere `touch`.
        if modified != self._modified and inode == self._inode:
            if not self._is_intact():
                raise self._overwritten()
            self._modified = modified

    def _check_header(self) -> None:
        if self._header.tobytes() != self._known_header:
            raise self._overwritten()

    def _overwritten(self) -> InvalidArtifact:
        return InvalidArtifact(
            f"{os.fsdecode(self._path)} was overwritten while it was open. Open it again. "
            "To update an artifact that is in use, rename a new file over it."
        )

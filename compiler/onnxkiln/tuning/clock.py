"""The time that a tuning run has, and its reports of progress."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from onnxkiln.codegen.program import Progress
from onnxkiln_runtime.errors import Fail

from .processes import OutOfTime

# For starting the command, and for tidying up.
_SPARE_SECONDS, _SPARE_SHARE = 0.3, 0.01


class Clock:
    def __init__(self, seconds: float, progress: Progress | None = None) -> None:
        self.start, self._progress = time.monotonic(), progress
        self.deadline = self.start + seconds * (1 - _SPARE_SHARE) - _SPARE_SECONDS

    def left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    def report(self, text: str) -> None:
        if self._progress:
            left, total = self.left(), self.deadline - self.start
            self._progress(f"{text}; {left:.0f} s left", int(total - left), math.ceil(total))

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """One without which the run cannot go on."""
        self.report(name)
        try:
            yield
        except OutOfTime as error:
            raise Fail(f"The time ran out while {name.lower()}. Allow more seconds.") from error

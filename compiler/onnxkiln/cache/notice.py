"""Tells the user that a session is waiting for a compile, which would look like a hang."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

Progress = Callable[[str, int, int], None]

QUIET_SECONDS = 2.0
_REFRESH_SECONDS = 0.25
_ERASE_LINE = "\r\x1b[K"


@contextmanager
def announced(name: str) -> Iterator[Progress | None]:
    """Gives a function to report progress to, if standard error is a terminal."""
    start, finished, stage = time.monotonic(), threading.Event(), "Starting"
    on_terminal = bool(sys.stderr and sys.stderr.isatty())

    def report(step: str, done: int, total: int) -> None:
        nonlocal stage
        stage = f"{step} {done}/{total}" if total > 1 else step

    def announce() -> None:
        if finished.wait(QUIET_SECONDS):
            return
        _write(f"onnxkiln: compiling {name!r}. Later runs will find it in the cache.\n")
        while on_terminal:
            _write(f"{_ERASE_LINE}{stage}, {time.monotonic() - start:.0f} s")
            if finished.wait(_REFRESH_SECONDS):
                _write(_ERASE_LINE)
                return

    thread = threading.Thread(target=announce, name="onnxkiln-notice", daemon=True)
    thread.start()
    try:
        yield report if on_terminal else None
    finally:
        finished.set()
        thread.join()


def _write(text: str) -> None:
    with suppress(AttributeError, OSError, ValueError):  # A daemon may have no standard error.
        sys.stderr.write(text)
        sys.stderr.flush()

"""Runs functions in forked processes, so that a crash or a hang costs only that one call."""

from __future__ import annotations

import ctypes
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import NoReturn, TypeVar

from onnxkiln import compile_lock
from onnxkiln_runtime.errors import Fail, OnnxKilnError

_T = TypeVar("_T")
_PR_SET_PDEATHSIG = 1


class OutOfTime(Fail):
    """The time for tuning ended during a call."""


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def ending(status: int) -> str:
    """How a process ended, from its status as `subprocess` gives it."""
    return f"it was ended by {signal.Signals(-status).name}" if status < 0 else f"status {status}"


def run_forked(
    calls: Sequence[Callable[[], _T]], width: int, deadline: float, limit: float = float("inf")
) -> Iterator[tuple[int, _T | OnnxKilnError]]:
    """Each call's position and result, as it ends. A call has `limit` seconds."""
    waiting = list(enumerate(calls))
    running: dict[Connection, tuple[int, int, float]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < width:
                position, call = waiting.pop(0)
                reader, writer = Pipe(duplex=False)
                if not (pid := os.fork()):
                    _answer(call, writer)
                writer.close()
                running[reader] = position, pid, min(time.monotonic() + limit, deadline)
            first = min(running, key=lambda reader: running[reader][2])
            with compile_lock.released():
                ready = wait(list(running), max(running[first][2] - time.monotonic(), 0))
            reader = next((each for each in running if each in ready), first)
            position, _, end = running[reader]
            answer = []
            if ready:
                with suppress(EOFError, OSError):  # It crashed.
                    answer.append(reader.recv())
            elif end < deadline:
                answer.append(Fail(f"it took over {limit:.0f} s"))
            else:
                answer.append(OutOfTime())
            status = _end(reader, running.pop(reader)[1])
            yield position, answer[0] if answer else Fail(ending(status))
    finally:
        for reader, (_, pid, _) in running.items():
            _end(reader, pid)


def only(results: Iterator[tuple[int, _T | OnnxKilnError]]) -> _T:
    """The result of a single call, which must have succeeded."""
    ((_, result),) = results
    if isinstance(result, OnnxKilnError):
        raise result
    return result


def _answer(call: Callable[[], object], writer: Connection) -> NoReturn:
    try:
        die_with_parent()
        try:
            writer.send(call())
        except OnnxKilnError as error:
            writer.send(error)
        except Exception as error:
            writer.send(Fail(repr(error)))
    finally:
        os._exit(1)


def _end(reader: Connection, pid: int) -> int:
    reader.close()
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

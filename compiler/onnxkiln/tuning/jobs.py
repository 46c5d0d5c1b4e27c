"""What runs on the machine that is measured. Each job has a process of its own.

A reply is a set of plain arrays, so that the tuner never unpickles what a worker sends.
"""

from __future__ import annotations

import io
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import onnxkiln_runtime
from onnxkiln.measure.difference import relative_error
from onnxkiln_runtime import InferenceSession, SessionOptions, cpu, providers
from onnxkiln_runtime.custom_ops import CustomOp, numpy_op
from onnxkiln_runtime.errors import EPFail, Fail, OnnxKilnError

from .processes import die_with_parent, ending

Feeds = Mapping[str, Any]
Reply = dict[str, np.ndarray[Any, Any]]

CAPTURE = "onnxkiln::capture"
BALLAST, BALLAST_ROW = "ballast", 4096
FEWEST_TURNS, _MOST_TURNS = 3, 200


class Job(NamedTuple):
    name: str  # Of a function below, which takes the artifacts and then the arguments.
    artifacts: Sequence[Path]
    arguments: Mapping[str, Any]
    limit: float  # In seconds.


def run_job(job: Job) -> bytes:
    """The reply as an .npz file, which holds "failure" if the job failed, crashed or hung."""
    with tempfile.NamedTemporaryFile(prefix="onnxkiln-") as reply:
        command = [sys.executable, "-P", "-m", __name__, reply.name]
        try:
            ended = subprocess.run(
                command, input=pickle.dumps(job), capture_output=True, timeout=job.limit
            )
        except subprocess.TimeoutExpired:
            return _encode({"failure": np.array(f"it ran for over {job.limit:.0f} s")})
        if ended.returncode:
            last = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            return _encode({"failure": np.array(f"{ending(ended.returncode)} {last}".strip())})
        return reply.read()


def _encode(reply: Reply) -> bytes:
    content = io.BytesIO()
    np.savez(content, allow_pickle=False, **reply)
    return content.getvalue()


def decode(content: bytes) -> Reply | OnnxKilnError:
    with np.load(io.BytesIO(content), allow_pickle=False) as file:
        return Fail(str(file["failure"])) if "failure" in file else dict(file)


def device_name(target: str) -> str | None:
    return next((device.metadata["name"] for device in providers.hardware(target)), None)


def describe(*, target: str, remote: bool) -> Reply:
    if lack := providers.lack_of(target):
        raise EPFail(f"Cannot measure {target} kernels: {lack}")
    facts = {"name": device_name(target), "cores": cpu.usable_cores()}
    if remote:
        from onnxkiln.codegen.target import find_target

        metadata = providers.hardware(target)[0].metadata
        facts |= {"cpu": find_target(None).cpu, "gpu_arch": metadata.get("architecture", "")}
    return {key: np.array(value) for key, value in facts.items()}


def _open(path: Path, threads: int, *custom_ops: CustomOp) -> InferenceSession:
    # With a pool for each session, one's idle threads would spin through the other's turn.
    onnxkiln_runtime.set_global_thread_pool_sizes(threads, 0)
    options = SessionOptions()
    options.use_per_session_threads = False
    for op in custom_ops:
        options.register_custom_op(op)
    return InferenceSession(path, options)


def capture(model: Path, *, cases: Sequence[Feeds], threads: int) -> Reply:
    """The bytes of the operands with which each task is first called, by "case.task.operand"."""
    reply: Reply = {}

    def keep(*operands: np.ndarray[Any, Any], task: int) -> None:
        for position, operand in enumerate(operands):
            reply.setdefault(f"{case}.{task}.{position}", operand.ravel().view(np.uint8))

    domain, op_type = CAPTURE.split("::")
    session = _open(model, threads, numpy_op(domain, op_type)(keep))
    for case, feeds in enumerate(cases):  # noqa: B007
        session.run(None, feeds)
    return reply


def race(*models: Path, cases: Sequence[Feeds], threads: int, seconds: float) -> Reply:
    """Whole runs and their steps, by "case.model"; "calls" lists a run's (step, flops, bytes)."""
    sessions = [_open(model, threads) for model in models]
    reply: Reply = {}
    for case, feeds in enumerate(cases):
        turns = _take_turns([partial(_run_and_steps, s, feeds) for s in sessions], seconds)
        for number, (session, times) in enumerate(zip(sessions, turns)):
            reply[f"runs.{case}.{number}"] = times[:, 0]
            reply[f"steps.{case}.{number}"] = times[:, 1:]
            calls = [(t.index, t.flops, t.bytes) for t in session.profile(feeds)]
            reply[f"calls.{case}.{number}"] = np.array(calls, np.int64).reshape(-1, 3)
    return reply


def trial(
    default: Path, candidate: Path, *, cases: Sequence[Feeds], threads: int, seconds: float
) -> Reply:
    """The candidate's error and both probes' steps. A case gives its ballast as a count of rows."""
    sessions = _open(default, threads), _open(candidate, threads)
    reply: Reply = {"name": np.array(device_name(sessions[0].manifest.target["kind"]))}
    for case, given in enumerate(cases):
        feeds = {**given, BALLAST: np.ones((given[BALLAST], BALLAST_ROW), np.float32)}
        expected, actual = (session.run(None, feeds) for session in sessions)
        reply[f"error.{case}"] = np.array(relative_error(actual, expected))
        turns = _take_turns([partial(_steps, s, feeds) for s in sessions], seconds)
        reply |= {f"steps.{case}.{number}": times for number, times in enumerate(turns)}
    return reply


def _steps(session: InferenceSession, feeds: Feeds) -> list[float]:
    session.run(None, feeds)  # The caches hold the other session's data.
    seconds = [0.0] * len(session.manifest.steps)
    for timed in session.profile(feeds):
        seconds[timed.index] += timed.duration_ns / 1e9
    return seconds


def _run_and_steps(session: InferenceSession, feeds: Feeds) -> list[float]:
    steps, start = _steps(session, feeds), time.perf_counter()
    session.run(None, feeds)
    return [time.perf_counter() - start, *steps]


def _take_turns(
    samplers: Sequence[Callable[[], list[float]]], seconds: float
) -> list[np.ndarray[Any, Any]]:
    turns: list[list[list[float]]] = []
    end = time.perf_counter() + seconds
    while len(turns) < FEWEST_TURNS or (len(turns) < _MOST_TURNS and time.perf_counter() < end):
        turns.append([sample() for sample in samplers])
    return [np.array(samples) for samples in zip(*turns)]


def _main() -> None:
    die_with_parent()
    job = pickle.load(sys.stdin.buffer)
    functions: list[Callable[..., Reply]] = [describe, capture, race, trial]
    try:
        reply = {f.__name__: f for f in functions}[job.name](*job.artifacts, **job.arguments)
    except OnnxKilnError as error:
        reply = {"failure": np.array(str(error))}
    Path(sys.argv[1]).write_bytes(_encode(reply))


if __name__ == "__main__":
    _main()

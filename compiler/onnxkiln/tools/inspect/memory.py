"""The working memory of a run. Sizes may depend on the data, so only a run can tell."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxkiln.tools.measure.worker import memory_status
from onnxkiln_runtime import RunOptions, SessionOptions
from onnxkiln_runtime.errors import Fail, Unsupported
from onnxkiln_runtime.execution.program import Program
from onnxkiln_runtime.format.artifact import Artifact

LONGEST_RUN_SECONDS = 30  # A loop may never end on inputs that were made up.
_FORGET_PEAK = "5"


def working_bytes(artifact: Artifact, threads: int, feeds: Mapping[str, Any]) -> int:
    """The most that a new session's first run adds to this process, apart from mapped files."""
    if (kind := artifact.manifest.target["kind"]) != "cpu":
        raise Unsupported(f"working memory is measured on the CPU, not on {kind}")
    options, running = SessionOptions(), RunOptions()
    options.intra_op_num_threads = threads
    program = Program(artifact, options.program_options())
    try:
        Path("/proc/self/clear_refs").write_text(_FORGET_PEAK)
    except OSError as error:
        raise Fail(f"Cannot write {error.filename}: {error.strerror}") from error
    timer = threading.Timer(LONGEST_RUN_SECONDS, setattr, (running, "terminate", True))
    timer.start()
    try:
        before = memory_status()["RssAnon"]
        outputs = program.run_with(feeds, **running.run_arguments())
        after = memory_status()
        del outputs
    finally:
        timer.cancel()
    mapped = after["VmRSS"] - after["RssAnon"]
    return max(after["VmHWM"] - mapped - before, 0)

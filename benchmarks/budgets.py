"""Time the jobs that have a budget, beside ONNX Runtime. Fails if one is missed or wrong."""

import argparse
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from benchmarks.compare import timed_compile
from benchmarks.markdown import Table, figure
from onnxkiln.tools.measure.compare import OURS, compare
from onnxkiln_runtime.system import cpu
from tests.frontend.hard_cases import cost, ranks

PEER = "onnxruntime"
HIGHEST_ERROR = 1e-6


class Budget(NamedTuple):
    case: Callable[[], tuple[onnx.ModelProto, dict[str, Any], Any]]
    timed: str  # "run" or "compile".
    seconds: float


BUDGETS = (
    Budget(ranks.sequence_grows_in_linear_time, "run", 1.0),
    Budget(cost.suppression_stops_early, "run", 0.03),
    Budget(cost.many_small_parts_compile, "compile", 4.0),
)


def measure(budget: Budget, threads: int) -> tuple[float, float, float]:
    """Our time, the peer's time, and our error."""
    model, feeds, _ = budget.case()
    with tempfile.TemporaryDirectory() as folder:
        source, artifact = Path(folder, "model.onnx"), Path(folder, "model.kiln")
        onnx.save(model, source)
        compiling = timed_compile(source, artifact, ONNXKILN_CACHE=str(Path(folder, "cache")))
        files = {OURS: artifact, PEER: source}
        results = compare(files, {"": feeds}, threads=threads, seconds=1, reference=source)
    for result in results.values():
        if result.failure:
            sys.exit(f"{budget.case.__name__}: {result.failure}")
    ours, peer = results[OURS], results[PEER]
    if budget.timed == "compile":
        return compiling, peer.cold_start, ours.error[""]
    return ours.latency[""].median, peer.latency[""].median, ours.error[""]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.budgets", description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="REGEX", help="such as 'suppression'")
    parser.add_argument("--threads", type=int, default=cpu.usable_cores())
    args = parser.parse_args(arguments)
    chosen = [b for b in BUDGETS if re.search("|".join(args.patterns), b.case.__name__)]
    if not chosen:
        parser.error(f"nothing matches; the jobs are {[b.case.__name__ for b in BUDGETS]}")
    table = Table("Job", "Timed  ", f"{OURS} ms", f"{PEER} ms", "Budget ms", "Verdict")
    print(table.header)
    verdicts = []
    for budget in chosen:
        ours, peer, error = measure(budget, args.threads)
        timely = "met" if ours <= budget.seconds else "MISSED"
        verdicts.append(timely if error <= HIGHEST_ERROR else "WRONG")
        times = [figure(seconds, 1e3) for seconds in (ours, peer, budget.seconds)]
        print(table.row([budget.case.__name__, budget.timed, *times, verdicts[-1]]), flush=True)
    return int(set(verdicts) != {"met"})


if __name__ == "__main__":
    sys.exit(main())

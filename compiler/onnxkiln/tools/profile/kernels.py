"""Per-kernel times, gathered over many runs."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from onnxkiln.tools.measure.peak import Peak
from onnxkiln_runtime import InferenceSession
from onnxkiln_runtime.api.profiling import StepTime

FEWEST_RUNS, MOST_RUNS = 3, 1000


@dataclass(frozen=True)
class Kernel:
    """One step's cost in a run, summed over its calls."""

    index: int
    name: str
    schedule: str
    form: str
    nodes: Sequence[str]
    op_types: Sequence[str]
    after: Sequence[int]
    calls: int
    seconds: float
    flops: int
    bytes: int
    share: float  # Of all kernels' time.
    of_peak: float | None


@dataclass(frozen=True)
class Profile:
    seconds: float  # Of a whole run, with timers off.
    runs: int
    peak: Peak | None
    kernels: Sequence[Kernel]  # Those that ran, in the program's order.


def take_profile(
    session: InferenceSession, feeds: Mapping[str, Any], seconds: float, peak: Peak | None
) -> tuple[Profile, list[StepTime]]:
    """Each kernel's median over about `seconds` of runs, and the steps of the last run."""
    session.run(None, feeds)
    wholes: list[float] = []
    durations: dict[int, list[int]] = defaultdict(list)
    deadline = time.perf_counter() + seconds
    while len(wholes) < FEWEST_RUNS or (len(wholes) < MOST_RUNS and time.perf_counter() < deadline):
        start = time.perf_counter()
        session.run(None, feeds)
        wholes.append(time.perf_counter() - start)
        times = session.profile(feeds)
        calls: dict[int, list[StepTime]] = defaultdict(list)
        for timed in times:
            calls[timed.index].append(timed)
        for index, group in calls.items():
            durations[index].append(sum(timed.duration_ns for timed in group))
    typical = {index: max(median(durations[index]), 1) / 1e9 for index in calls}
    total = sum(typical.values())
    kernels = []
    for index, group in sorted(calls.items()):
        step = group[0].step
        flops, size = sum(timed.flops for timed in group), sum(timed.bytes for timed in group)
        kernel = Kernel(
            index,
            step.name,
            step.schedule,
            step.form,
            step.nodes,
            step.op_types,
            step.after,
            calls=len(group),
            seconds=typical[index],
            flops=flops,
            bytes=size,
            share=typical[index] / total,
            of_peak=peak.share(flops, size, typical[index]) if peak else None,
        )
        kernels.append(kernel)
    return Profile(median(wholes), len(wholes), peak, kernels), times

"""Shares the time of a tuning run between searching and confirming."""

from __future__ import annotations

import time
from functools import partial

from onnxkiln_runtime.system import cpu

from .baseline import Baseline
from .clock import Clock
from .confirming import Outcome, Referee
from .jobs import FEWEST_TURNS
from .search import Search

_BUILDS_A_CORE, _JOBS_A_MACHINE = 3, 2  # In a batch, so that few wait for its slowest.
_COMPARISON_TURNS, _RUNS_A_TURN, _SHORTEST_COMPARISON = 20, 6, 1.0
# Of the time left after profiling, at most: for one comparison, and for all the confirming.
_COMPARISON_SHARE, _CONFIRMING_SHARE = 0.06, 0.4


def search_and_confirm(
    baseline: Baseline, search: Search, clock: Clock, trials: float
) -> Outcome | None:
    """None if there was no time to confirm anything."""
    left, turns = clock.left(), [_RUNS_A_TURN * profile.seconds for profile in baseline.profiles]
    # A comparison is short if the model is, and a slow model gets what can be spared.
    wanted = [max(_COMPARISON_TURNS * turn, _SHORTEST_COMPARISON) for turn in turns]
    seconds = [each * min(_COMPARISON_SHARE * left / sum(wanted), 1) for each in wanted]
    comparing = sum(max(each, FEWEST_TURNS * turn) + 2 * turn for each, turn in zip(seconds, turns))
    one_round = 1.5 * baseline.rebuild_seconds + comparing
    confirming = max(one_round, min(2 * one_round, _CONFIRMING_SHARE * left))
    _search(search, clock, clock.deadline - confirming, trials, len(turns))

    clock.report("Confirming the winners inside the model")
    compare = partial(baseline.compare, seconds=seconds)
    referee = Referee(baseline.bench.builder, baseline.bench.hardware, compare, len(turns))
    return referee.confirm(baseline.tasks, clock.deadline)


def _search(search: Search, clock: Clock, end: float, trials: float, runs: int) -> None:
    cores, batch_seconds = cpu.usable_cores(), 0.0
    while search.trials < trials and (begun := time.monotonic()) < end:
        size = max(_BUILDS_A_CORE * cores, _JOBS_A_MACHINE * search.bench.machines.count())
        # Candidates that are built but never measured would be wasted.
        size = size if begun + batch_seconds < end else cores
        if not (batch := search.next_batch(int(min(size, trials - search.trials)))):
            break
        for _ in search.measure(batch, end):
            saved = sum(task.saved() for task in search.tasks) / runs
            clock.report(f"{search.trials} trials, best so far {1 / (1 - saved):.3f}x")
        batch_seconds = max(batch_seconds, time.monotonic() - begun)

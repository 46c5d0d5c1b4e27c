"""Decides what to measure next, and records each trial as it ends."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from onnxkiln.records.file import Setting, Trial, append_records

from .features import Features
from .measuring import Bench, Candidate
from .ranking import Ranker
from .space import Point
from .tasks import Case, Task

# The ranker chooses among all the points found so far. Each choice first adds a few: some near the
# best, with this many knobs drawn afresh, and the best with what has won on other kernels.
_NEAR, _BORROWED = (1, 1, 2, 2, 3), 2
_REPEATS = 2  # How often a leader is measured, so that luck alone does not keep it ahead.


class Search:
    def __init__(
        self, tasks: Sequence[Task], bench: Bench, records: Path, earlier: list[Trial], seed: int
    ) -> None:
        self.bench, self.records = bench, records
        self.history = _in_todays_terms(earlier, tasks)
        self.trials = self.failures = 0
        self.tasks, self._rng = tasks, random.Random(seed)
        self._features = cache(self._describe)
        for trial in (trial for trial in self.history if trial.hardware == bench.hardware):
            for task in (task for task in tasks if task.problem == trial.problem):
                task.learn(trial)
        self.resumed = sum(len(task.tried) for task in tasks)

    def next_batch(self, size: int) -> list[Candidate]:
        """Empty once every candidate has been measured."""
        leaders = [c for task in self.tasks for c in _unproven_leaders(task)]
        batch = [*(c for task in self.tasks for c in _untried_forms(task)), *leaders][:size]
        ranker = Ranker(self.history, self._rng)
        wins = [changes for task in self.tasks for changes in task.wins()]
        promise = {task: task.promise() for task in self.tasks}
        while len(batch) < size and promise:
            counts = Counter(task for task, _ in batch)
            task = max(promise, key=lambda t: promise[t] / (2 + len(t.tried) + counts[t]))
            taken = [point for other, point in batch if other is task]
            if point := self._propose(task, taken, wins, ranker):
                batch.append(Candidate(task, point))
            else:
                del promise[task]
        return batch

    def measure(self, batch: Sequence[Candidate], deadline: float) -> Iterator[None]:
        """Yields after each trial."""
        for (task, _), trials in self.bench.measure(batch, deadline):
            default = Candidate(task, task.space.default)
            # The ranker needs to see each kernel's default too.
            firsts = [
                self.bench.trial(default, case, trial.default_seconds, trial.default_seconds)
                for case, trial in zip(task.cases, trials)
                if trial.speedup and not any(map(case.speedup, case.speedups))
            ]
            append_records(self.records, [*firsts, *trials])
            self.history += [*firsts, *trials]
            for trial in trials:
                task.learn(trial)
            self.trials += 1
            self.failures += any(trial.error for trial in trials)
            yield

    def _propose(
        self, task: Task, taken: Sequence[Point], wins: Sequence[Setting], ranker: Ranker
    ) -> Point | None:
        rng, space = self._rng, task.space
        (case,) = rng.choices(task.cases, [case.share for case in task.cases])
        leader, _ = task.best([case])
        for changes in _NEAR:
            space.step_from(leader, changes, rng)
        fitting = [changes for changes in wins if changes.keys() <= leader.plan.knobs.keys()]
        for won in rng.sample(fitting, min(_BORROWED, len(fitting))):
            space.resolve({**leader.knobs, **won})
        space.anywhere(rng)
        done = {space.default.key, *task.tried, *(point.key for point in taken)}
        while not (untried := [p for key, p in space.points.items() if key not in done]):
            if not space.anywhere(rng):
                return None
        known, tried = (
            [self._features(Candidate(task, point), case) for point in points]
            for points in (untried, [space.default, *taken])
        )
        own = task.problem, case.call.size
        tried += [trial.features for trial in self.history if (trial.problem, trial.size) == own]
        return untried[ranker.choose(known, tried)]

    def _describe(self, candidate: Candidate, case: Case) -> Features:
        return candidate.features(case, self.bench.hardware.threads)


def _in_todays_terms(trials: Sequence[Trial], tasks: Sequence[Task]) -> list[Trial]:
    """Gives version 1's trials of these tasks their problems and sizes."""
    known = {
        alias: (task.problem, case.call.size)
        for task in tasks
        for case in task.cases
        for alias in case.aliases
    }

    def translated(trial: Trial) -> Trial:
        key = trial.problem, trial.size
        problem, size = known.get(key, key)
        return replace(trial, problem=problem, size=size)

    return list(map(translated, trials))


def _untried_forms(task: Task) -> list[Candidate]:
    return [Candidate(task, point) for point in task.other_forms() if point.key not in task.tried]


def _unproven_leaders(task: Task) -> list[Candidate]:
    leaders = {task.best([case])[0]: case for case in task.cases}
    return [
        Candidate(task, point)
        for point, case in leaders.items()
        if point is not task.space.default and len(case.speedups[point.key]) < _REPEATS
    ]

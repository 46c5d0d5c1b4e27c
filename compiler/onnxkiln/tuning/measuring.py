"""Turns candidates into trials: builds them, checks them against the default, and times them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnxkiln.records.file import Hardware, Trial
from onnxkiln_passes.ir.dtypes import Array
from onnxkiln_runtime.errors import Fail, OnnxKilnError

from . import forms, jobs
from .building import Builder, Built
from .features import Features, features
from .jobs import Job, Reply
from .machines import Machines
from .processes import OutOfTime
from .space import Point
from .tasks import Case, Task

TOLERANCE = 2e-4  # Relative to the default's result. Another order of sums stays far below it.
_CASE_SECONDS = 0.12
_START_SECONDS, _SLOWEST_RUNS = 20, 200  # A trial's time limit, the latter in runs of the model.


class Change(NamedTuple):
    before: float
    after: float

    @classmethod
    def between(cls, before: Array, after: Array) -> Change:
        """Neighbouring turns share their noise, so their ratio is steadier than either time."""
        usual = float(np.median(before))
        return cls(usual, usual * float(np.median(after / np.maximum(before, 1e-9))))


class Candidate(NamedTuple):
    task: Task
    point: Point

    def features(self, case: Case, threads: int) -> Features:
        default = self.task.space.default.plan
        return features(self.point.plan, default, case.call.symbols, case.cold_bytes, threads)


class Bench:
    def __init__(
        self, builder: Builder, machines: Machines, hardware: Hardware, run_seconds: float
    ) -> None:
        """`run_seconds` is how long the model takes on all its inputs."""
        self.builder, self.machines, self.hardware = builder, machines, hardware
        self.limit = _START_SECONDS + _SLOWEST_RUNS * run_seconds
        self._defaults: dict[Task, Built | OnnxKilnError] = {}

    def measure(
        self, batch: Sequence[Candidate], deadline: float
    ) -> Iterator[tuple[Candidate, list[Trial]]]:
        """A trial for each case of each candidate that ends in time. No build runs meanwhile."""
        new = list(dict.fromkeys(task for task, _ in batch if task not in self._defaults))
        wanted = [(task.nodes[0], point.knobs) for task, point in batch]
        probes = dict(self.builder.probes([*((t.nodes[0], {}) for t in new), *wanted], deadline))
        self._defaults |= {task: probes[position] for position, task in enumerate(new)}
        ready: list[tuple[Candidate, Built, Built]] = []
        for position, candidate in enumerate(batch, len(new)):
            default, built = self._defaults[candidate.task], probes[position]
            if isinstance(default, Built) and isinstance(built, Built):
                ready.append((candidate, default, built))
            elif not isinstance(default, OutOfTime) and not isinstance(built, OutOfTime):
                cause = built if isinstance(default, Built) else default
                yield candidate, self._failed(candidate, f"It did not build: {cause}")
        work = [self._job(candidate.task, *pair) for candidate, *pair in ready]
        for position, reply in self.machines.run(work, deadline):
            candidate, _, built = ready[position]
            built.path.unlink()
            if not isinstance(reply, OnnxKilnError):
                yield candidate, list(self._trials(candidate, reply))
            elif not isinstance(reply, OutOfTime):
                yield candidate, self._failed(candidate, f"It did not run: {reply}")

    def _job(self, task: Task, default: Built, built: Built) -> Job:
        arguments = {
            "cases": [(case.call.feeds, case.cold_bytes) for case in task.cases],
            "steps": [*default.steps, *built.steps],
            "threads": self.hardware.threads,
            "seconds": _CASE_SECONDS,
        }
        return Job(jobs.trial, [default.path, built.path], arguments, self.limit)

    def _trials(self, candidate: Candidate, reply: Reply) -> Iterator[Trial]:
        if (name := str(reply["name"])) != self.hardware.name:
            raise Fail(f"Give each kind of worker its own key: {self.hardware.name} is not {name}")
        allowed = TOLERANCE + forms.tolerance(
            candidate.point.plan, candidate.task.space.default.plan
        )
        for number, case in enumerate(candidate.task.cases):
            if not (error := float(reply[f"error.{number}"])) <= allowed:
                problem = f"Its result differs from the default's by {error:.2g}"
                yield self.trial(candidate, case, None, None, problem)
                continue
            before, after = Change.between(*reply[f"seconds.{number}"])
            yield self.trial(candidate, case, after, before)

    def _failed(self, candidate: Candidate, error: str) -> list[Trial]:
        return [self.trial(candidate, case, None, None, error) for case in candidate.task.cases]

    def trial(
        self,
        candidate: Candidate,
        case: Case,
        seconds: float | None,
        default_seconds: float | None,
        error: str | None = None,
    ) -> Trial:
        known = candidate.features(case, self.hardware.threads)
        key = candidate.task.problem, self.hardware, case.call.size, candidate.point.knobs
        return Trial(*key, seconds, default_seconds, known, error)

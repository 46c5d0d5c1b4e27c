"""Times the tuned model against the untuned one, and keeps the winners that hold up inside it."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onnxkiln.records.file import Choice, FormTimes, Hardware, Record, Setting
from onnxkiln.records.problem import float32_problem, problem_of
from onnxkiln_passes.ir.graph import Node

from .building import Builder
from .forms import FORM
from .jobs import Reply
from .measuring import Change
from .processes import OutOfTime
from .tasks import WORTHWHILE, Case, Task

Winners = Mapping[tuple[Task, Case], Setting]

_ROUNDS = 3


@dataclass(frozen=True)
class Outcome:
    winners: Winners = field(default_factory=dict)
    runs: Sequence[Change] = ()  # By set of inputs. Empty if there are no winners.
    cases: Mapping[Case, Change] = field(default_factory=dict)  # In the first run that has each.


def records_of(tasks: Sequence[Task], winners: Winners, hardware: Hardware) -> list[Record]:
    """Every size of each problem that was tried. The heaviest task is last, so it prevails."""
    tried = {task.problem for task in tasks if task.tried}
    return [
        record
        for task in sorted(tasks, key=lambda task: task.share)
        if task.problem in tried
        for case in task.cases
        for record in _records(task, case, winners.get((task, case)), hardware)
    ]


def _records(task: Task, case: Case, winner: Setting | None, hardware: Hardware) -> list[Record]:
    """A budget may not afford the fastest form, so each form's best is recorded."""
    default, place = task.space.default, (hardware, case.call.size)
    if FORM not in default.knobs:
        return [Choice(task.problem, *place, winner or {})]
    best = task.best_by_form(case) if winner else {default.knobs[FORM]: (default, 1.0)}
    times = {form: 1 / speedup for form, (_, speedup) in best.items()} if winner else {}
    records: list[Record] = [
        FormTimes(float32_problem(default.plan.kernel).name, *place, {}, times)
    ]
    for point, _ in best.values():
        knobs = {
            name: x for name, x in point.knobs.items() if name != FORM and point is not default
        }
        records.append(Choice(problem_of(point.plan.kernel).name, *place, knobs))
    return records


def _as_built(task: Task, case: Case, winner: Setting, forms: Mapping[Node, str]) -> Setting:
    """The knobs of the fastest form that some of the task's kernels were given."""
    if FORM not in winner:
        return winner
    given = {forms[node] for node in task.nodes}
    taken = (pair for form, pair in task.best_by_form(case).items() if form in given)
    return max(taken, key=lambda pair: pair[1], default=(task.space.default, 1))[0].knobs


class Referee:
    def __init__(
        self, builder: Builder, hardware: Hardware, compare: Callable[[Path], Reply], runs: int
    ) -> None:
        """`compare` times an artifact against the untuned one."""
        self.builder, self.hardware, self.compare, self.runs = builder, hardware, compare, runs

    def confirm(self, tasks: Sequence[Task], deadline: float) -> Outcome | None:
        """None if there was no time to decide."""
        winners = {
            (task, case): point.knobs
            for task in tasks
            for case in task.cases
            if (point := task.best(self._together(task, case))[0]) is not task.space.default
        }
        faster, seconds = None, 0.0
        for _ in range(_ROUNDS):
            if not winners:
                return faster or Outcome()
            if (start := time.monotonic()) + seconds > deadline:
                break
            try:
                outcome = self._measure(tasks, winners, deadline)
            except OutOfTime:
                break
            seconds = time.monotonic() - start
            slower = self._slower_runs(outcome)
            faster = faster if slower else outcome
            losers = {pair for pair in winners if not self._gains(outcome, *pair)} or {
                (task, case)
                for task, case in winners
                if any(slower.intersection(other.runs) for other in self._together(task, case))
            }
            if not losers:
                break
            winners = {pair: knobs for pair, knobs in winners.items() if pair not in losers}
        return faster

    def _together(self, task: Task, case: Case) -> Sequence[Case]:
        return task.cases if self.builder.one_setting else [case]

    def _gains(self, outcome: Outcome, task: Task, case: Case) -> bool:
        changes = [outcome.cases[other] for other in self._together(task, case)]
        return sum(c.before for c in changes) >= WORTHWHILE * sum(c.after for c in changes)

    def _slower_runs(self, outcome: Outcome) -> set[int]:
        changed = {run for _, case in outcome.winners for run in case.runs}
        return {run for run in changed if outcome.runs[run].after >= outcome.runs[run].before}

    def _measure(self, tasks: Sequence[Task], winners: Winners, deadline: float) -> Outcome:
        nodes = [node for task in tasks for node in task.nodes]
        built = self.builder.model(records_of(tasks, winners, self.hardware), nodes, deadline)
        reply, steps_of = self.compare(built.path), dict(zip(nodes, built.steps))
        built.path.unlink()
        cases = {}
        for task, case in winners:
            steps = [step for node in task.nodes for step in steps_of[node]]
            before, after = (reply[f"steps.{case.runs[0]}.{model}"] for model in (0, 1))
            cases[case] = Change.between(
                before[:, task.steps].sum(axis=1), after[:, steps].sum(axis=1)
            )
        runs = [
            Change.between(reply[f"runs.{r}.0"], reply[f"runs.{r}.1"]) for r in range(self.runs)
        ]
        forms = dict(zip(nodes, built.forms))
        taken = {pair: _as_built(*pair, knobs, forms) for pair, knobs in winners.items()}
        return Outcome(taken, runs, cases)

"""A model's problems whose kernels have knobs, and how much each matters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from statistics import fmean

import numpy as np

from onnxkiln.codegen.kernel import Kernel
from onnxkiln.records import version_1
from onnxkiln.records.file import Setting, Trial
from onnxkiln.records.matching import offers
from onnxkiln.records.problem import problem_of
from onnxkiln_passes.ir.dtypes import Array
from onnxkiln_passes.ir.graph import Node

from .building import Built
from .forms import FORM, FormKnob
from .jobs import Reply
from .probes import Call, can_probe, size_in_call, tapped_call
from .space import Point, Space, key_of

_SMALLEST_SHARE = 0.002
_LEAST_HEADROOM = 0.1
_COLDEST_BYTES = 64 << 20  # Beyond a core's caches.
WORTHWHILE = 1.01


@dataclass(eq=False)
class Case:
    """A task at one size."""

    call: Call
    cold_bytes: int  # How much other memory the model reads between two calls.
    runs: list[int] = field(default_factory=list)  # The sets of inputs that give this size.
    share: float = 0  # Of each of those runs' time, summed.
    # The digests and sizes under which version 1 recorded it.
    aliases: list[tuple[str, int]] = field(default_factory=list)
    speedups: dict[Hashable, list[float]] = field(default_factory=lambda: defaultdict(list))

    def speedup(self, key: Hashable) -> float:
        """A candidate that has failed once stays at 0."""
        measured = self.speedups.get(key)
        return fmean(measured) if measured and all(measured) else 0


@dataclass(eq=False)
class Task:
    """Kernels with one problem and the same sizes. The first is measured for them all."""

    problem: str
    nodes: list[Node]
    steps: list[int]  # In the untuned model.
    space: Space
    headroom: float  # The part of its time that is above the floor.
    cases: list[Case] = field(default_factory=list)
    tried: dict[Hashable, Setting] = field(default_factory=dict)

    @property
    def share(self) -> float:
        return sum(case.share for case in self.cases)

    def learn(self, trial: Trial) -> None:
        key = key_of(trial.knobs)
        for case in self.cases:
            if case.call.size == trial.size and key != self.space.default.key:
                case.speedups[key].append(trial.speedup)
        if all(key in case.speedups for case in self.cases):
            self.tried[key] = trial.knobs

    def best(self, cases: Sequence[Case]) -> tuple[Point, float]:
        """The fastest candidate for these cases together that slows none, and its speedup."""

        def speedup(key: Hashable) -> float:
            if min(case.speedup(key) for case in cases) < 1 / WORTHWHILE:
                return 0
            return sum(c.share for c in cases) / sum(c.share / c.speedup(key) for c in cases)

        for key in sorted(self.tried, key=speedup, reverse=True):
            if speedup(key) < WORTHWHILE:
                break
            if point := self._point_of(key):
                return point, speedup(key)
        return self.space.default, 1

    def _point_of(self, key: Hashable) -> Point | None:
        """A trial of another kernel or release, with other knobs, stands until it is repeated."""
        point = self.space.resolve(self.tried[key])
        if not point or point is self.space.default or not offers(point.plan, self.tried[key]):
            return None
        return point if point.key == key or point.key not in self.tried else None

    def other_forms(self) -> list[Point]:
        """With their own default knobs."""
        own, forms = self.space.default.plan.knobs.get(FORM, (None, ()))
        return list(filter(None, (self.space.resolve({FORM: f}) for f in forms if f != own)))

    def best_by_form(self, case: Case) -> dict[str, tuple[Point, float]]:
        """The fastest candidate in each form that has been measured, and its speedup."""
        default = self.space.default
        best = {default.knobs[FORM]: (default, 1.0)}
        for key in sorted(filter(case.speedup, self.tried), key=case.speedup):
            if point := self._point_of(key):
                form, speedup = point.knobs[FORM], case.speedup(key)
                if form != default.knobs[FORM] or speedup >= WORTHWHILE:
                    best[form] = point, speedup
        return best

    def wins(self) -> list[Setting]:
        """What its best candidates change."""
        leaders = (self.best([case])[0] for case in self.cases)
        return list(filter(None, (self.space.changes(point.knobs) for point in leaders)))

    def saved(self) -> float:
        """The parts of the runs' times that its best candidates save, summed."""
        return sum(case.share * (1 - 1 / self.best([case])[1]) for case in self.cases)

    def promise(self) -> float:
        """What tuning might still save, likewise."""
        return self.headroom * (self.share - self.saved())


class Profile:
    """The untuned model's run on one set of inputs."""

    def __init__(self, reply: Reply, number: int) -> None:
        self.seconds = float(np.median(reply[f"runs.{number}.0"]))
        self.steps: Array = np.median(reply[f"steps.{number}.0"], axis=0)
        self._calls = reply[f"calls.{number}.0"]
        order, flops, moved = self._calls.T
        work = np.array([np.bincount(order, x, len(self.steps)) for x in (flops, moved)])
        # The floor is what the model's best kernels reach, in operations or in bytes a second.
        rates = (work / np.maximum(self.steps, 1e-6)).max(axis=1, keepdims=True, initial=1)
        self.floors: Array = (work / rates).max(axis=0)

    def share(self, steps: Sequence[int]) -> float:
        return float(self.steps[list(steps)].sum() / max(self.steps.sum(), 1e-9))

    def cold_bytes(self, steps: Sequence[int], weight_bytes: int) -> int:
        """Outside a loop, all the weights pass through the caches between two calls."""
        order = [step for step, _ in groupby(self._calls[:, 0].tolist())]
        first = next(step for step in order if step in steps)
        later = order[order.index(first) + 1 :]
        if first in later:
            moved = {step: size for step, _, size in self._calls.tolist() if size}
            weight_bytes = sum(moved.get(step, 0) for step in set(later[: later.index(first)]))
        return min(weight_bytes, _COLDEST_BYTES)


def find_tasks(
    forms: FormKnob, nodes: Sequence[Node], model: Built, profiles: Sequence[Profile]
) -> list[Task]:
    """One for each distinct kernel. `model` gives the steps of each of `nodes`."""
    alike: dict[str, list[int]] = defaultdict(list)
    for position, node in enumerate(nodes):
        if any(profile.share(model.steps[position]) for profile in profiles):
            alike[Kernel(node).text].append(position)
    tasks = []
    for positions in alike.values():
        node, steps = nodes[positions[0]], [s for p in positions for s in model.steps[p]]
        if max(p.share(steps) for p in profiles) < _SMALLEST_SHARE or not can_probe(node):
            continue
        plan = forms.plan(node, {})
        if plan and any(len(choices) > 1 for _, choices in plan.knobs.values()):
            space = Space(plan, partial(forms.plan, node))
            floor = sum(p.floors[steps].sum() for p in profiles)
            above = 1 - floor / sum(p.steps[steps].sum() for p in profiles)
            headroom = max(float(above), _LEAST_HEADROOM)
            problem = problem_of(plan.kernel).name
            tasks.append(Task(problem, [nodes[p] for p in positions], steps, space, headroom))
    return tasks


def add_cases(
    tasks: Sequence[Task], captured: Reply, model: Built, profiles: Sequence[Profile]
) -> None:
    calls: dict[tuple[int, int], list[Array]] = defaultdict(list)
    for name, content in captured.items():
        run, number, _ = map(int, name.split("."))
        calls[run, number].append(content)
    for (run, number), operands in calls.items():
        task, profile = tasks[number], profiles[run]
        if not (share := profile.share(task.steps)):
            continue
        call = tapped_call(task.nodes[0], operands)
        case = next((case for case in task.cases if case.call.size == call.size), None)
        if case is None:
            case = Case(call, profile.cold_bytes(task.steps, model.weight_bytes))
            kernel = task.space.default.plan.kernel
            size = size_in_call(version_1.kernel_size(kernel), kernel, call.symbols)
            case.aliases.append((version_1.kernel_digest(kernel), size))
            task.cases.append(case)
        case.runs.append(run)
        case.share += share


def merge_tasks(tasks: Sequence[Task]) -> list[Task]:
    """Kernels that will share their records are tuned as one, on the heaviest of them."""
    merged: dict[Hashable, Task] = {}
    for task in sorted(tasks, key=lambda task: -task.share):
        calls = tuple((case.call.size, *case.runs) for case in task.cases)
        heaviest = merged.setdefault((task.problem, calls), task)
        if heaviest is not task:
            heaviest.nodes += task.nodes
            heaviest.steps += task.steps
            for case, lighter in zip(heaviest.cases, task.cases):
                case.share += lighter.share
                case.aliases += lighter.aliases
    return list(merged.values())

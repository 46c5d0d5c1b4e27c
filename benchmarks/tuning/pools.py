"""Measures a seeded sample of each task's space, so that searches can be replayed over it."""

import random
import tempfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from onnxkiln.driver import compiling
from onnxkiln.options import CompileOptions
from onnxkiln.records.file import Trial, read_records
from onnxkiln.tuning.baseline import Baseline
from onnxkiln.tuning.clock import Clock
from onnxkiln.tuning.machines import ThisMachine
from onnxkiln.tuning.measuring import Candidate
from onnxkiln.tuning.search import Search
from onnxkiln.tuning.space import key_of
from onnxkiln.tuning.tasks import Task

BATCH = 16
LEADERS, REPEATS = 6, 3  # The best are measured again, so that luck does not set the goal.
DAY = 86400

Pool = Sequence[Trial]  # One for each candidate. The default's comes first.


def measure(folder: Path, records: Path, tasks: int, points: int) -> None:
    """The heaviest tasks of the model's first case."""
    earlier = read_records(records).trials if records.exists() else []
    model, inputs, clock = folder / "model.onnx", min(folder.glob("*.npz")), Clock(DAY)
    with closing(ThisMachine()) as here, compiling(), tempfile.TemporaryDirectory() as scratch:
        baseline = Baseline(model, CompileOptions(), inputs, None, here, clock, Path(scratch))
        heaviest = sorted(baseline.tasks, key=lambda task: -task.cases[0].share)[:tasks]
        search = Search(heaviest, baseline.bench, records, earlier, seed=0)

        def run(candidates: Sequence[Candidate]) -> None:
            for start in range(0, len(candidates), BATCH):
                list(search.measure(candidates[start : start + BATCH], clock.deadline))

        for task in heaviest:
            pool, (case,) = sample(task, points), task.cases
            run([c for c in pool if c.point.key not in task.tried])
            for _ in range(REPEATS):
                leaders = sorted(pool, key=lambda c: -case.speedup(c.point.key))[:LEADERS]
                run([c for c in leaders if len(case.speedups[c.point.key]) < REPEATS])


def sample(task: Task, count: int) -> list[Candidate]:
    rng = random.Random(task.problem)
    points = filter(None, (task.space.anywhere(rng) for _ in range(count)))
    return [Candidate(task, point) for point in points]


def read_pools(records: Path) -> list[Pool]:
    found: dict[tuple[str, int], dict[object, list[Trial]]] = {}
    for trial in read_records(records).trials:
        if trial.speedup:
            points = found.setdefault((trial.problem, trial.size), {})
            points.setdefault(key_of(trial.knobs), []).append(trial)
    return [list(map(_averaged, points.values())) for points in found.values()]


def _averaged(trials: Sequence[Trial]) -> Trial:
    return replace(trials[0], seconds=1, default_seconds=fmean(t.speedup for t in trials))

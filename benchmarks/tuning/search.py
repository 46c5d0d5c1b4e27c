"""Count the trials that XGBoost and random search need to come within 2% of the best time.

A seeded sample of each task's space is measured once. Both searches then replay those times.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from benchmarks.markdown import Table
from benchmarks.tuning import model_folder
from onnxkiln.driver import compiling
from onnxkiln.options import CompileOptions
from onnxkiln.tuning.machines import ThisMachine
from onnxkiln.tuning.measuring import Bench, Candidate
from onnxkiln.tuning.ranking import Ranker
from onnxkiln.tuning.records import Trial, read_records
from onnxkiln.tuning.run import Run
from onnxkiln.tuning.search import Search, choose
from onnxkiln.tuning.tasks import Task

NEAR = 1.02
BATCH = 4

Pools = Mapping[str, Sequence[Trial]]  # By kernel. The default's trial comes first.


def prepare(folder: Path, tasks: int, scratch: Path) -> tuple[list[Task], Bench]:
    """The heaviest tasks of the model's first case."""
    run = Run(ThisMachine(), time.monotonic() + 3600, None)
    inputs = min(folder.glob("*.npz"))
    bench = run.prepare(folder / "model.onnx", CompileOptions(), inputs, None, scratch)
    return sorted(run.tasks, key=lambda task: -task.cases[0].share)[:tasks], bench


def sample(task: Task, count: int) -> list[Candidate]:
    rng = random.Random(0)
    points = filter(None, (task.space.anywhere(rng) for _ in range(count)))
    return [Candidate(task, point) for point in points]


def measure(folder: Path, args: argparse.Namespace) -> None:
    earlier = read_records(args.records).trials if args.records.exists() else []
    with compiling(), tempfile.TemporaryDirectory() as scratch:
        tasks, bench = prepare(folder, args.tasks, Path(scratch))
        search = Search(tasks, bench, args.records, earlier, seed=0)
        for task in tasks:
            new = [c for c in sample(task, args.points) if c.point.key not in task.tried]
            for start in range(0, len(new), BATCH):
                list(search.measure(new[start : start + BATCH], time.monotonic() + 3600))


def is_near(seen: Sequence[Trial], pool: Sequence[Trial]) -> bool:
    """The default counts for neither: where it is near the best, there would be no search."""
    return max((t.speedup for t in seen[1:]), default=0) * NEAR >= max(t.speedup for t in pool[1:])


def replay(pools: Pools, seed: int, *, learn: bool) -> dict[str, int]:
    """The tasks take turns and share one model, as in a real run."""
    rng, needed = random.Random(seed), dict[str, int]()
    left = {kernel: rng.sample(pool[1:], len(pool) - 1) for kernel, pool in pools.items()}
    seen = {kernel: [pool[0]] for kernel, pool in pools.items()}
    while True:
        for kernel, pool in pools.items():
            if is_near(seen[kernel], pool):
                needed.setdefault(kernel, len(seen[kernel]) - 1)
        if len(needed) == len(pools):
            return needed
        ranker = Ranker([t for trials in seen.values() for t in trials] if learn else [], seed)
        for kernel, trials in left.items():
            if trials:
                position = choose([t.features for t in trials], ranker, rng) if learn else 0
                seen[kernel].append(trials.pop(position))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning.search", description=__doc__)
    add = parser.add_argument
    add("records", type=Path, help="holds the measurements; a run resumes from it")
    add("models", nargs="*", type=model_folder, metavar="MODEL", help="with none, only replay")
    add("--tasks", type=int, default=2, help="for each model")
    add("--points", type=int, default=200, help="for each task")
    add("--seeds", type=int, default=20)
    args = parser.parse_args()
    for folder in args.models:
        measure(folder, args)
    pools: dict[str, list[Trial]] = {}
    for trial in read_records(args.records).trials:
        if trial.speedup:
            pools.setdefault(trial.kernel, []).append(trial)
    runs = [[replay(pools, s, learn=learn) for s in range(args.seeds)] for learn in (False, True)]
    table = Table("Task", "Points", "Within 2%", "Best gain", "Random", "XGBoost")
    print(table.header)
    for kernel, pool in pools.items():
        (schedule,) = (name[9:] for name in pool[0].features if name.startswith("schedule="))
        near = sum(is_near([pool[0], trial], pool) for trial in pool[1:])
        cells = str(len(pool) - 1), str(near), f"{max(t.speedup for t in pool):.2f}"
        means = (f"{fmean(run[kernel] for run in each):.1f}" for each in runs)
        print(table.row([f"{schedule} {kernel[:6]}", *cells, *means]))
    by_chance, learnt = (sum(sum(run.values()) for run in each) for each in runs)
    print(f"\nXGBoost needs {learnt / by_chance:.2f} of random search's trials")


if __name__ == "__main__":
    main()

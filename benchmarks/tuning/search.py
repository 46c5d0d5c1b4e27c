"""Count the trials that XGBoost and random search need to come within 2% of the best time.

A seeded sample of each task's space is measured once. Both searches then replay those times.
"""

import argparse
import random
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.markdown import Table
from benchmarks.tuning import model_folder
from benchmarks.tuning.pools import Pool, measure, read_pools
from onnxkiln.records.file import Trial
from onnxkiln.tuning.features import Features
from onnxkiln.tuning.ranking import Ranker

NEAR = 1.02

# From a task's candidates and those it has tried. It is given no time that is not yet measured.
Chooser = Callable[[Sequence[Features], Sequence[Features]], int]
Strategy = Callable[[Sequence[Trial], random.Random], Chooser]

STRATEGIES: dict[str, Strategy] = {
    "Random": lambda _, rng: lambda candidates, _: rng.randrange(len(candidates)),
    "Prior alone": lambda _, rng: Ranker([], rng).choose,
    "XGBoost": lambda seen, rng: Ranker(seen, rng).choose,
}


def goal(pool: Pool) -> float:
    """The default counts for no search: where it is near the best, there would be none."""
    return max(trial.speedup for trial in pool[1:]) / NEAR


def replay(pools: Sequence[Pool], strategy: Strategy, seed: int) -> list[int]:
    """Each task's trials. The tasks take turns and share one model, as in a real run."""
    rng, seen = random.Random(seed), [pool[0] for pool in pools]
    left = [list(pool[1:]) for pool in pools]
    goals, needed, turn = list(map(goal, pools)), [0] * len(pools), 0
    while not all(needed):
        chooser, turn = strategy(seen, rng), turn + 1
        for task, trials in enumerate(left):
            if trials:
                own = trials[0].problem, trials[0].size
                tried = [trial.features for trial in seen if (trial.problem, trial.size) == own]
                seen.append(trials.pop(chooser([trial.features for trial in trials], tried)))
                if not needed[task] and seen[-1].speedup >= goals[task]:
                    needed[task] = turn
    return needed


def report(pools: Sequence[Pool], seeds: int) -> None:
    runs = [[replay(pools, each, seed) for seed in range(seeds)] for each in STRATEGIES.values()]
    needed = np.mean(runs, axis=1)
    table = Table("Task", "Points", "Within 2%", "Best gain", *STRATEGIES)
    print(table.header)
    for pool, means in zip(pools, needed.T):
        (schedule,) = (name for name in pool[0].features if name.startswith("schedule="))
        name = f"{schedule.removeprefix('schedule=')} `{pool[0].problem}`"
        near = sum(trial.speedup >= goal(pool) for trial in pool[1:])
        cells = name, str(len(pool) - 1), str(near), f"{goal(pool) * NEAR:.2f}"
        print(table.row([*cells, *(f"{mean:.1f}" for mean in means)]))
    print()
    gaining = needed[:, [goal(pool) > 1 for pool in pools]]
    for tasks, counts in (("all tasks", needed), ("those whose default is over 2% off", gaining)):
        if counts.size:
            prior, learnt = counts[1:].sum(axis=1) / counts[0].sum()
            print(f"On {tasks}: {learnt:.2f} of random search's trials; prior alone {prior:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning.search", description=__doc__)
    add = parser.add_argument
    add("records", type=Path, help="holds the measurements; a run resumes from it")
    add("models", nargs="*", type=model_folder, metavar="MODEL", help="with none, only replay")
    add("--tasks", type=int, default=2, help="for each model")
    add("--points", type=int, default=200, help="for each task")
    add("--seeds", type=int, default=20, help="0 only measures")
    args = parser.parse_args()
    for folder in args.models:
        measure(folder, args.records, args.tasks, args.points)
    if args.seeds:
        report(read_pools(args.records), args.seeds)


if __name__ == "__main__":
    main()

"""The stages of one tuning run, and how they share its time."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from onnxkiln.codegen.program import Progress
from onnxkiln.driver import Generator
from onnxkiln.feeds.files import read_feeds
from onnxkiln.feeds.generate import generate_feeds
from onnxkiln.frontend.files import Model
from onnxkiln.options import CompileOptions
from onnxkiln_runtime import cpu
from onnxkiln_runtime.errors import Fail

from .building import Builder
from .confirming import Outcome, Referee
from .jobs import FEWEST_TURNS, Feeds, Job, Reply, device_name
from .machines import Fleet, Machines
from .matching import kernel_nodes
from .measuring import Bench
from .processes import OutOfTime, only
from .records import Hardware
from .search import Search
from .tasks import Profile, add_cases, find_tasks

Inputs = Feeds | str | os.PathLike[str]

_SMALLEST_BATCH = 4
_PROFILE_SECONDS = 0.3
_RACE_TURNS, _RUNS_A_TURN = 20, 6
_CONFIRMING_SHARE = 0.4  # Of the time left after profiling, at most.
_SPARE_SECONDS = 0.3


class Run:
    def __init__(self, machines: Machines, end: float, progress: Progress | None) -> None:
        self.machines, self.start, self.deadline = machines, time.monotonic(), end - _SPARE_SECONDS
        self._progress = progress or (lambda *_: None)
        self.implied: dict[str, str] = {}

    def prepare(
        self,
        model: Model,
        options: CompileOptions,
        inputs: Inputs | Sequence[Inputs],
        threads: int | None,
        folder: Path,
    ) -> Bench:
        """Finds the tasks, and the operands with which the model calls them."""
        with self._stage("Reading the model"):
            generator, hardware = self._find_hardware(options, threads)
            imported, _ = generator.lower(model, lambda *_: None)
        given = [inputs] if isinstance(inputs, Mapping | str | os.PathLike) else inputs
        cases = [
            dict(x) if isinstance(x, Mapping) else read_feeds([os.fspath(x)], imported.inputs)
            for x in given
        ] or [generate_feeds(imported.inputs, options.dims)]
        self.arguments = {"cases": cases, "threads": hardware.threads}
        builder, nodes = (
            Builder(generator, imported, folder),
            list(kernel_nodes(imported.function.body)),
        )
        with self._stage("Compiling the untuned model"):
            self.untuned = builder.model({}, nodes, self.deadline)
        with self._stage("Profiling the untuned model"):
            reply = self._job("race", self.untuned.path, seconds=_PROFILE_SECONDS)
        self.profiles = [Profile(reply, number) for number in range(len(cases))]
        tasks = find_tasks(generator, nodes, self.untuned, self.profiles)
        with self._stage("Capturing the operands of the kernels"):
            begun = time.monotonic()
            numbers = {node: number for number, task in enumerate(tasks) for node in task.nodes}
            tapped = builder.tapped_model(numbers, self.deadline)
            add_cases(tasks, self._job("capture", tapped.path), self.untuned, self.profiles)
            tapped.path.unlink()
            self.rebuild_seconds = time.monotonic() - begun
        self.tasks = [task for task in tasks if task.cases]
        return Bench(builder, self.machines, hardware, sum(p.seconds for p in self.profiles))

    def search(self, search: Search, trials: float) -> None:
        left = self.deadline - time.monotonic()
        turns = [_RUNS_A_TURN * profile.seconds for profile in self.profiles]
        # A race is short if the model is, and a slow model gets what can be spared.
        self.race_seconds = min(max(_RACE_TURNS * max(turns), 0.5), 0.1 * left / len(turns))
        racing = sum(max(self.race_seconds, FEWEST_TURNS * turn) + 2 * turn for turn in turns)
        one_round = 1.5 * self.rebuild_seconds + racing
        end = self.deadline - max(one_round, min(2 * one_round, _CONFIRMING_SHARE * left))
        batch_seconds = 0.0
        while search.trials < trials and (begun := time.monotonic()) < end:
            size = max(_SMALLEST_BATCH, cpu.usable_cores(), 2 * self.machines.count())
            # Candidates that are built but never measured would be wasted.
            size = size if begun + batch_seconds < end else 1
            if not (batch := search.next_batch(int(min(size, trials - search.trials)))):
                break
            for _ in search.measure(batch, end):
                self._report(f"{search.trials} trials, best so far {self._estimate():.3f}x")
            batch_seconds = max(batch_seconds, time.monotonic() - begun)

    def confirm(self, bench: Bench) -> Outcome | None:
        race = partial(self._job, "race", self.untuned.path, seconds=self.race_seconds)
        self._report("Confirming the winners inside the model")
        one_setting = bench.builder.generator.gpu is not None
        referee = Referee(bench.builder, race, len(self.profiles), one_setting)
        return referee.confirm(self.tasks, self.deadline)

    def _find_hardware(
        self, options: CompileOptions, threads: int | None
    ) -> tuple[Generator, Hardware]:
        remote = isinstance(self.machines, Fleet)
        job = Job("describe", [], {"target": options.target, "remote": remote}, math.inf)
        facts = {name: str(value) for name, value in self._reply(job).items()}
        if remote and facts["name"] != device_name(options.target):
            unset = [name for name in ("cpu", "gpu_arch") if getattr(options, name) is None]
            self.implied = {name: facts[name] for name in unset if facts[name]}
        generator = Generator(replace(options, **self.implied))  # type: ignore[arg-type]
        threads = threads or int(facts["cores"])
        return generator, Hardware(options.target, generator.architecture, facts["name"], threads)

    def _job(self, name: str, *artifacts: Path, **arguments: Any) -> Reply:
        return self._reply(Job(name, artifacts, self.arguments | arguments, math.inf))

    def _reply(self, job: Job) -> Reply:
        job = job._replace(limit=self.deadline - time.monotonic() + _SPARE_SECONDS)
        return only(self.machines.run([job], self.deadline))

    def _estimate(self) -> float:
        cases = [(task, case) for task in self.tasks for case in task.cases]
        saved = sum(case.share * (1 - 1 / task.best([case])[1]) for task, case in cases)
        return 1 / (1 - saved / len(self.profiles))

    def _report(self, text: str) -> None:
        now, total = time.monotonic(), self.deadline - self.start
        left = max(self.deadline - now, 0)
        self._progress(f"{text}; {left:.0f} s left", int(total - left), math.ceil(total))

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        self._report(name)
        try:
            yield
        except OutOfTime as error:
            raise Fail(f"The time ran out while {name.lower()}. Allow more seconds.") from error

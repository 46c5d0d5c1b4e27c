"""Chooses the forms of a program's kernels, as a compile's options ask, and reports on them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxkiln.codegen.backends import Backend
from onnxkiln.codegen.forms import Form
from onnxkiln.codegen.program import Progress
from onnxkiln.feeds.files import read_samples
from onnxkiln.feeds.fitting import fit_feeds
from onnxkiln.frontend import Imported
from onnxkiln.options import CompileOptions
from onnxkiln.records.matching import Times
from onnxkiln_passes.ir.dtypes import Array
from onnxkiln_passes.ir.graph import Node
from onnxkiln_runtime.errors import InvalidArgument, OnnxKilnError, RuntimeException, Unsupported

from .costs import CostModel, flops
from .effects import Choice
from .groups import find_groups, move_outliers, plausible_forms
from .probes import Calls, Copy, selecting, selector_feeds
from .samples import Feeds, Reference, Runner, why_not_runnable
from .search import search
from .sites import Planner, Site, set_form
from .uniform import everywhere, named_form

# Runs are counted and never timed, so that the choice depends on no clock. Beyond the first few,
# they take about as long as compiling the kernels that multiply does.
_FREE_RUNS, _MOST_RUNS = 19, 500
_CYCLES_A_KERNEL = 1e9
_CYCLES_AN_OUTPUT_ELEMENT, _CYCLES_A_RUN = 60, 1e6

Build = Callable[[Imported, Path], object]


@dataclass(frozen=True)
class Report:
    """What the summary and the manifest say of a compile's precision."""

    precision: str | None
    max_error: float | None
    kernels: Mapping[str, int]  # Of the products and tables, by form.
    work: Mapping[str, float]  # The share of the multiplications, by form.
    samples: int = 0
    seeded: bool = False
    error: float | None = None  # The largest of any output on any sample. None if not measured.
    labels_equal: bool = True  # Whether integers, texts and shapes stayed as they were.
    unmeasured: str | None = None  # Why seeded inputs could not be run.


class Chosen(NamedTuple):
    imported: Imported  # A copy of the program, with its forms set.
    report: Report
    sites: Mapping[Node, Site]  # By their nodes in that copy.


def check_options(options: CompileOptions, backend: Backend) -> None:
    if options.precision is not None:
        named_form(options.precision, backend)
    if options.samples and (cause := why_not_runnable(options, backend)):
        raise Unsupported(
            f"Measuring the error needs a machine that can run the target, and this one cannot: "
            f"{cause}. Compile on one that can, or give a precision with no inputs."
        )


class Chooser:
    def __init__(
        self,
        imported: Imported,
        options: CompileOptions,
        backend: Backend,
        build: Build,
        folder: Path,
        progress: Progress,
    ) -> None:
        self._imported, self._options, self._backend = imported, options, backend
        self._build, self._folder, self._progress = build, folder, progress
        self._planner = Planner(backend)
        self._sites = self._planner.sites(imported.function)
        self._calls = Calls(imported.function, self._sites)
        self._samples: Sequence[Feeds] = read_samples(options.samples, imported.inputs)
        self._reference: Reference | None = None
        self._unmeasured: str | None = None
        if options.samples or options.seeded_inputs:
            self._run_float32()

    def forms_of(self, site: Site) -> list[Form]:
        """Those that a budget might give it."""
        budget = self._options.max_error
        return [f for f in plausible_forms(budget) if self._planner.plan(site, f)] if budget else []

    def choose(self, times: Times) -> Chosen:
        options, error, copy = self._options, None, Copy(self._imported)
        if options.max_error is None:
            forms = everywhere(Form(str(options.precision)), self._sites, self._planner)
        else:
            forms, error = self._search(float(options.max_error), times)
        work: Counter[str] = Counter()
        for site, form in forms.items():
            work[form.value] += flops(site, self._calls if self._reference else None)
            set_form(copy.nodes[site.node], form, site.scales)
        report = Report(
            options.precision,
            options.max_error and float(options.max_error),
            dict(Counter(form.value for form in forms.values()).most_common()),
            {form: amount / work.total() for form, amount in work.most_common() if amount},
            len(self._samples),
            bool(self._samples) and not options.samples,
            error,
            unmeasured=self._unmeasured,
        )
        sites = {copy.nodes[site.node]: site for site in forms}
        return Chosen(replace(self._imported, function=copy.function), report, sites)

    def awaits_measuring(self, report: Report) -> bool:
        """Whether only a run of the finished artifact can tell its error."""
        return report.error is None and self._reference is not None

    def measured(self, report: Report, artifact: Path) -> Report:
        assert self._reference
        self._progress("Measuring the error", 0, 1)
        errors = self._errors(Runner(artifact, self._options.custom_ops), {})
        of_floats = errors[np.isfinite(self._reference.counts) | np.isfinite(errors)]
        error = float(of_floats.max(initial=0))
        return replace(report, error=error, labels_equal=len(of_floats) == len(errors))

    def _run_float32(self) -> None:
        """Finds the reference, and the sizes at which the kernels are called."""
        if cause := why_not_runnable(self._options, self._backend):
            self._unmeasured = f"this machine cannot run the target: {cause}"
            return
        path = self._folder / "float32.kiln"
        moves_outliers = self._options.max_error is not None and self._options.target == "cpu"
        self._build(self._calls.tapped(self._imported, energies=moves_outliers), path)
        runner = Runner(path, [*self._options.custom_ops, self._calls.operator])
        self._progress("Running in float32", 0, 1)
        outputs = self._run_given(runner) if self._samples else self._run_seeded(runner)
        self._reference = Reference(outputs) if self._samples else None
        path.unlink()

    def _run_given(self, runner: Runner) -> list[Any]:
        outputs = []
        for number, feeds in enumerate(self._samples, 1):
            try:
                outputs += runner.run(feeds)
            except OnnxKilnError as error:
                raise type(error)(f"The model does not run on sample {number}: {error}") from error
        return outputs

    def _run_seeded(self, runner: Runner) -> list[Any]:
        def run(feeds: Feeds) -> list[Any]:
            self._calls.clear()
            return runner.run(feeds)

        try:
            feeds, outputs = fit_feeds(self._imported.inputs, self._options.dims, run)
        except (InvalidArgument, RuntimeException) as error:
            self._unmeasured = f"the model does not run on seeded inputs: {error}"
            return []
        self._samples = [feeds]
        return outputs

    def _errors(self, runner: Runner, more: Feeds) -> Array:
        """Of every output of every sample. A run that now fails has infinite ones."""
        assert self._reference
        try:
            outputs = [x for feeds in self._samples for x in runner.run({**feeds, **more})]
        except (InvalidArgument, RuntimeException):
            return np.full(len(self._reference.counts), math.inf)
        return self._reference.errors(outputs)

    def _search(self, budget: float, times: Times) -> tuple[dict[Site, Form], float]:
        assert self._reference
        sites, calls, counts = self._sites, self._calls, self._reference.counts
        forms = dict.fromkeys(sites, Form.FLOAT32)
        costs = CostModel(sites, self._planner, calls, len(self._samples), times)
        groups = find_groups(sites, self._planner, calls, costs, budget)
        if not groups or not len(counts):
            return forms, 0.0
        move_outliers(groups, calls)
        probe = selecting(self._imported, [group.forms for group in groups], calls)
        self._build(probe, path := self._folder / "probe.kiln")
        runner, runs, done = Runner(path, self._options.custom_ops), self._runs(costs), 0

        def errors_of(choice: Choice) -> Array:
            nonlocal done
            self._progress("Measuring errors", done := done + 1, runs)
            selected = [choice.get(group, Form.FLOAT32) for group in groups]
            return self._errors(runner, selector_feeds(selected))

        choice, error = search(groups, errors_of, counts, budget, runs, len(self._samples))
        path.unlink()
        for group, form in choice.items():
            forms |= {site: own[form] for site, own in group.forms.items() if form in own}
        return forms, error

    def _runs(self, costs: CostModel) -> int:
        """How many times the search may run all the samples."""
        assert self._reference
        comparing = _CYCLES_AN_OUTPUT_ELEMENT * self._reference.elements
        each = costs.cycles + comparing + _CYCLES_A_RUN * len(self._samples)
        kernels = len({site.kernel.text for site in self._sites})
        return min(_FREE_RUNS + int(kernels * _CYCLES_A_KERNEL / each), _MOST_RUNS)

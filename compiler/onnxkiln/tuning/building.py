"""Builds artifacts in forked processes, several at a time. The tuner's own IR never changes."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from onnxkiln.codegen.host.steps import Variant, Variants
from onnxkiln.codegen.kernel import Kernel
from onnxkiln.driver import Generator
from onnxkiln.frontend import Imported
from onnxkiln.records.file import Choice, Setting
from onnxkiln.records.matching import Application, latest_settings
from onnxkiln_passes.ir.graph import Node
from onnxkiln_runtime.errors import OnnxKilnError
from onnxkiln_runtime.system import cpu

from .probes import probe, tap
from .processes import only, run_forked

_PROBE_SECONDS = 120


class Built(NamedTuple):
    path: Path
    steps: Sequence[Sequence[int]]  # For each node that was asked about.
    weight_bytes: int


class Builder:
    def __init__(self, generator: Generator, imported: Imported, folder: Path) -> None:
        self.generator, self.imported, self.folder = generator, imported, folder
        self.one_setting = generator.backend.one_setting
        self._paths = (folder / f"{number}.kiln" for number in count())

    def model(self, choices: Sequence[Choice], nodes: Sequence[Node], deadline: float) -> Built:
        """As a compile with these choices would make it."""

        def write(path: Path) -> Built:
            settings, function = latest_settings(choices), self.imported.function
            applied = Application(settings, function, self.generator.backend)
            return self._write(self.imported, applied.variants, nodes, path)

        return self._one(write, deadline)

    def tapped_model(self, tasks: Mapping[Node, int], deadline: float) -> Built:
        def write(path: Path) -> Built:
            tap(self.imported.function, tasks)
            return self._write(self.imported, {}, [], path)

        return self._one(write, deadline)

    def probes(
        self, wanted: Sequence[tuple[Node, Setting]], deadline: float
    ) -> Iterator[tuple[int, Built | OnnxKilnError]]:
        def write(node: Node, knobs: Setting, path: Path) -> Built:
            program, measured = probe(node)
            variants = {Kernel(measured).text: [Variant(0, knobs)]}
            return self._write(program, variants, [measured], path)

        calls = [partial(write, node, knobs, next(self._paths)) for node, knobs in wanted]
        return run_forked(calls, cpu.usable_cores(), deadline, _PROBE_SECONDS)

    def _one(self, write: Callable[[Path], Built], deadline: float) -> Built:
        return only(run_forked([partial(write, next(self._paths))], 1, deadline))

    def _write(
        self, imported: Imported, variants: Variants, nodes: Sequence[Node], path: Path
    ) -> Built:
        tempfile.tempdir = str(self.folder)  # A build that is ended cannot tidy up.
        program = self.generator.write(imported, variants, path, lambda *_: None)
        steps: dict[Node, list[int]] = {node: [] for node in nodes}
        for number, node in enumerate(program.nodes):
            steps.get(node, []).append(number)
        return Built(path, list(steps.values()), program.weights.size)

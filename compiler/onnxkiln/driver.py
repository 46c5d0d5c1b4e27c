"""The compiler from end to end: a model in, an artifact out."""

from __future__ import annotations

import dataclasses
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxkiln_passes.ir.errors import IRError
from onnxkiln_passes.ir.graph import Function
from onnxkiln_passes.manager import run_passes
from onnxkiln_runtime.errors import Fail, InvalidArgument, InvalidGraph
from onnxkiln_runtime.format.artifact import Artifact, write_artifact
from onnxkiln_runtime.format.manifest import Manifest, Port

from . import compile_lock
from .cache.store import prune_now_and_then
from .codegen.backends import backend_for
from .codegen.host.steps import Variants
from .codegen.program import Program, Progress
from .codegen.target import Target
from .frontend import Imported, import_model
from .frontend.reading.files import Model
from .options import CompileOptions
from .precision.chooser import Chooser, Report, check_options
from .records.matching import Matches, match, recorded_times

Observer = Callable[[str, Function], None]


@dataclasses.dataclass(frozen=True)
class Summary:
    path: Path
    size: int
    seconds: float
    nodes: int
    kernels: int
    cached: int  # How many of the kernels were already in the cache.
    cpu: str
    features: Sequence[str]
    pass_seconds: Mapping[str, float]
    records: Matches | None
    precision: Report | None
    padding_computed: str | None  # Why padded positions are computed, or None if they are skipped.


def compile(
    model: Model,
    output: str | os.PathLike[str],
    *,
    progress: Progress | None = None,
    **options: Any,
) -> Summary:
    """Compile a path, bytes or a ModelProto. `options` are the fields of `CompileOptions`."""
    start, path, chosen = time.perf_counter(), Path(output), CompileOptions(**options)
    report = compile_lock.released()(progress) if progress else lambda *_: None
    _check_destination(model, path)
    with compiling():
        generator = Generator(chosen)
        imported, pass_seconds = generator.lower(model, report)
        if chosen.precision is None and chosen.max_error is None:
            (program, matches), forms = generator.build(imported, path, report), None
        else:
            program, matches, forms = _build_in_forms(generator, imported, path, report)
    prune_now_and_then()
    return Summary(
        path=path,
        size=path.stat().st_size,
        seconds=time.perf_counter() - start,
        nodes=imported.nodes,
        kernels=program.kernels,
        cached=program.cached,
        cpu=generator.backend.target.cpu,
        features=program.features,
        pass_seconds=pass_seconds,
        records=matches,
        precision=forms,
        padding_computed=imported.function.padding_computed,
    )


def _build_in_forms(
    generator: Generator, imported: Imported, path: Path, progress: Progress
) -> tuple[Program, Matches | None, Report]:
    with tempfile.TemporaryDirectory(prefix="onnxkiln-") as folder:
        build = partial(generator.build, progress=progress)
        options, backend = generator.options, generator.backend
        chooser = Chooser(imported, options, backend, build, Path(folder), progress)
        imported, report, _ = chooser.choose(recorded_times(options, backend))
        if not chooser.awaits_measuring(report):
            return *build(imported, path, report=report), report
        built = build(imported, draft := Path(folder, "draft.kiln"))
        report, artifact = chooser.measured(report, draft), Artifact(draft)
        artifact.manifest.precision = dataclasses.asdict(report)
        write_artifact(path, artifact.manifest, artifact.code, [np.asarray(artifact.weights)])
    return *built, report


class Generator:
    """The steps of a compile, for the target that some options name."""

    def __init__(self, options: CompileOptions) -> None:
        self.options, self.backend = options, backend_for(options)
        check_options(options, self.backend)

    def lower(
        self, model: Model, progress: Progress = lambda *_: None, observe: Observer | None = None
    ) -> tuple[Imported, dict[str, float]]:
        """Import and optimise. `observe` sees the program after the front end and each pass."""
        progress("Reading", 0, 1)
        imported = import_model(model, self.options)
        if observe:
            observe("frontend", imported.function)
        progress("Optimising", 0, 1)
        dump = None if self.options.dump_ir is None else Path(self.options.dump_ir)
        try:
            return imported, run_passes(
                imported.function,
                level=self.options.opt_level,
                passes=self.backend.passes(),
                dump=dump,
                after=observe,
            )
        except IRError as error:
            raise InvalidGraph(str(error)) from error
        except OSError as error:
            raise Fail(f"Cannot write the IR to {dump}: {error.strerror}") from error

    def build(
        self, imported: Imported, path: Path, progress: Progress, report: Report | None = None
    ) -> tuple[Program, Matches | None]:
        """With the knobs that the options' records have for it."""
        variants: Variants = {}
        matches = None
        if (records := self.options.records) is not None:
            variants, matches = match(records, imported.function, self.options, self.backend)
        return self.write(imported, variants, path, progress, report), matches

    def write(
        self,
        imported: Imported,
        variants: Variants,
        path: Path,
        progress: Progress,
        report: Report | None = None,
    ) -> Program:
        program = self.backend.generate(imported.function, variants, progress)
        progress("Writing", 0, 1)
        manifest = _manifest(imported, program, self.backend.target, self.options)
        manifest.precision = dataclasses.asdict(report) if report else {}
        write_artifact(path, manifest, program.code, program.weights.chunks())
        return program


@contextmanager
def compiling() -> Iterator[None]:
    with compile_lock.held():
        try:
            yield
        except OSError as error:
            raise Fail(f"Cannot write the compiler's temporary files: {error}") from error


def _check_destination(model: Model, path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        cause = "it is a folder" if path.is_dir() else "its folder does not exist"
        raise InvalidArgument(f"Cannot write {path}: {cause}.")
    if isinstance(model, str | os.PathLike) and os.path.realpath(model) == os.path.realpath(path):
        raise InvalidArgument(f"Cannot write {path}: that would overwrite the model.")


def _manifest(
    imported: Imported, program: Program, target: Target, options: CompileOptions
) -> Manifest:
    def with_default(port: Port) -> Port:
        if (array := imported.defaults.get(port.name)) is None:
            return port
        offset = program.weights.array(port.name, array)
        return dataclasses.replace(port, default={"offset": offset, "shape": array.shape})

    inputs = list(map(with_default, imported.inputs))
    return Manifest(
        inputs=inputs,
        outputs=imported.outputs,
        target={
            "kind": options.target,
            "triple": target.triple,
            "cpu": target.cpu,
            "features": program.features,
        },
        options={
            "opt_level": options.opt_level,
            "dims": dict(options.dims),
            "denotations": dict(options.denotations),
            "mem_pattern": options.mem_pattern,
            "parallel": options.parallel,
            "skip_padding": options.skip_padding,
        },
        metadata=imported.metadata,
        weights_size=program.weights.size,
        messages=program.messages,
        strings=imported.strings,
        steps=program.steps,
        device=program.device,
    )

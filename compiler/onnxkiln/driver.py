"""The compiler from end to end: a model in, an artifact out."""

from __future__ import annotations

import dataclasses
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnxkiln_passes.ir.errors import IRError
from onnxkiln_passes.ir.graph import Function
from onnxkiln_passes.manager import run_passes
from onnxkiln_passes.plan_branches import plan_branches
from onnxkiln_passes.plan_memory import plan_memory
from onnxkiln_runtime.artifact import write_artifact
from onnxkiln_runtime.errors import Fail, InvalidArgument, InvalidGraph
from onnxkiln_runtime.manifest import Manifest, Port

from .cache import prune
from .codegen.program import Program, Progress, generate
from .codegen.steps import Knobs
from .codegen.target import Target, find_target
from .frontend import Imported, import_model
from .frontend.files import Model
from .options import CompileOptions

Observer = Callable[[str, Function], None]

_ONE_AT_A_TIME = threading.RLock()  # Sizes and formulas are interned in one table.
_DEEPEST_CALL = (
    6000  # Formulas are read recursively. Fusion bounds their depth, whatever the model.
)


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


def compile(
    model: Model,
    output: str | os.PathLike[str],
    *,
    progress: Progress | None = None,
    **options: Any,
) -> Summary:
    """Compile a path, bytes or a ModelProto. `options` are the fields of `CompileOptions`."""
    start, path, chosen = time.perf_counter(), Path(output), CompileOptions(**options)
    report = progress or (lambda *_: None)
    _check_destination(model, path)
    target = find_target(chosen.cpu)
    with _compiling():
        gpu = None
        if chosen.target != "cpu":
            from .codegen.gpu.program import GpuGenerator

            gpu = GpuGenerator(chosen)
        imported, pass_seconds = lower(model, chosen, gpu.observe if gpu else None, report)
        knobs: Knobs = lambda _: {}
        if gpu:
            program = gpu.generate(imported.function, target, knobs, report)
        else:
            memory = plan_memory(imported.function, reuse=chosen.mem_pattern)
            if chosen.parallel:
                plan_branches(imported.function, memory)
            program = generate(imported.function, memory, target, knobs, report)
        report("Writing", 0, 1)
        manifest = _manifest(imported, program, target, chosen)
        write_artifact(path, manifest, program.code, program.weights.chunks())
    prune()
    return Summary(
        path=path,
        size=path.stat().st_size,
        seconds=time.perf_counter() - start,
        nodes=imported.nodes,
        kernels=program.kernels,
        cached=program.cached,
        cpu=target.cpu,
        features=target.features,
        pass_seconds=pass_seconds,
    )


@contextmanager
def _compiling() -> Iterator[None]:
    with _ONE_AT_A_TIME:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, _DEEPEST_CALL))
        try:
            yield
        except OSError as error:
            raise Fail(f"Cannot write the compiler's temporary files: {error}") from error
        finally:
            sys.setrecursionlimit(limit)


def lower(
    model: Model,
    options: CompileOptions,
    observe: Observer | None = None,
    progress: Progress = lambda *_: None,
) -> tuple[Imported, dict[str, float]]:
    """Import and optimise. `observe` sees the program after the front end and after each pass."""
    progress("Reading", 0, 1)
    imported = import_model(model, options)
    if observe:
        observe("frontend", imported.function)
    progress("Optimising", 0, 1)
    dump = None if options.dump_ir is None else Path(options.dump_ir)
    try:
        return imported, run_passes(
            imported.function,
            level=options.opt_level,
            cpu=options.target == "cpu",
            dump=dump,
            after=observe,
        )
    except IRError as error:
        raise InvalidGraph(str(error)) from error
    except OSError as error:
        raise Fail(f"Cannot write the IR to {dump}: {error.strerror}") from error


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
            "features": target.features,
        },
        options={
            "opt_level": options.opt_level,
            "dims": dict(options.dims),
            "denotations": dict(options.denotations),
            "mem_pattern": options.mem_pattern,
            "parallel": options.parallel,
        },
        metadata=imported.metadata,
        weights_size=program.weights.size,
        messages=program.messages,
        strings=imported.strings,
        steps=program.steps,
        device=program.device,
    )

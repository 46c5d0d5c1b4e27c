"""Finds the stage of the compiler after which a model's results are wrong."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from onnxkiln import driver
from onnxkiln.options import CompileOptions
from onnxkiln_passes.ir.errors import IRError
from onnxkiln_passes.ir.graph import Function
from onnxkiln_passes.ir.interpret import interpret
from onnxkiln_runtime.execution.ports import StringTable, from_native, native_tensors, to_native
from onnxkiln_runtime.format.manifest import Manifest

CODE_GENERATION = "code generation"


def guilty_stage(
    model: Path,
    options: CompileOptions,
    manifest: Manifest,
    feeds: dict[str, Any],
    are_wrong: Callable[[list[Any]], bool],
) -> str | None:
    """Interprets the IR after each stage. None if the interpreter cannot run this model."""
    if any(step.host for step in manifest.steps):
        return None
    table = StringTable(manifest.strings)
    tensors = [x for port in manifest.inputs for x in to_native(port, feeds.get(port.name), table)]
    types = [dtype for port in manifest.outputs for _, dtype, _ in native_tensors(port)]
    guilty: list[str] = []

    def outputs(function: Function) -> list[Any]:
        arrays = [x.view(param.dtype.storage) for x, param in zip(tensors, function.body.params)]
        results = (np.array(x).view(dtype) for x, dtype in zip(interpret(function, arrays), types))
        return [from_native(port, results, table) for port in manifest.outputs]

    def observe(stage: str, function: Function) -> None:
        try:
            if not guilty and are_wrong(outputs(function)):
                guilty.append(stage)
        except IRError:
            guilty.append(stage)

    driver.Generator(options).lower(model, observe=observe)
    return guilty[0] if guilty else CODE_GENERATION

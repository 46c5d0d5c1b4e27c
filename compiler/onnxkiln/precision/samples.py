"""The sample inputs, runs of an artifact on them, and the errors of its outputs."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxkiln import compile_lock
from onnxkiln.codegen.backends import Backend
from onnxkiln.difference import relative_error
from onnxkiln.feeds.files import flatten
from onnxkiln.options import CompileOptions
from onnxkiln_passes.ir.dtypes import Array
from onnxkiln_runtime import InferenceSession, SessionOptions
from onnxkiln_runtime.api import providers
from onnxkiln_runtime.api.custom_ops import CustomOp
from onnxkiln_runtime.system import cpu

Feeds = Mapping[str, Any]


def why_not_runnable(options: CompileOptions, backend: Backend) -> str | None:
    target = backend.target
    if target.triple != cpu.triple():
        return f"it is {cpu.triple()}, not {target.triple}"
    if missing := sorted(set(target.features) - cpu.features()):
        return f"it lacks {', '.join(missing)}"
    if lack := providers.lack_of(options.target):
        return lack
    own = providers.hardware(options.target)[0].metadata.get("architecture")
    return f"its GPU is {own}" if options.gpu_arch and own != backend.architecture else None


class Runner:
    """Runs an artifact. Its random operators draw the same numbers each time."""

    def __init__(self, path: Path, custom_ops: Sequence[CustomOp]) -> None:
        self._path, self._options = os.fspath(path), SessionOptions()
        for op in custom_ops:
            self._options.register_custom_op(op)
        self._session: InferenceSession | None = None

    def run(self, feeds: Feeds) -> list[Any]:
        with compile_lock.released():
            session = self._session or InferenceSession(self._path, self._options)
            hosts = (step.host for step in session.manifest.steps if step.host)
            draws = [host["config"] for host in hosts if host["name"] == "random_key"]
            for number, config in enumerate(draws):
                config["seed"] = number if config["seed"] is None else config["seed"]
            self._session = None if draws else session  # A session counts its draws.
            return session.run(None, feeds)


class Reference:
    """The float32 outputs of every sample, in one list."""

    def __init__(self, outputs: Sequence[Any]) -> None:
        self._outputs = outputs
        floats = [[x for x in _arrays(output) if _is_float(x)] for output in outputs]
        self.elements = sum(x.size for arrays in floats for x in arrays)
        # For each output, how many numbers its error is averaged over. Some have none.
        self.counts: Array = np.array(
            [min(filter(None, map(_count, arrays)), default=math.inf) for arrays in floats]
        )

    def errors(self, outputs: Sequence[Any]) -> Array:
        return np.array(list(map(_error, outputs, self._outputs)))


def _arrays(output: Any) -> Iterator[Array]:
    return (array for _, array in flatten({"": output}))


def _is_float(array: Array) -> bool:
    return "float" in array.dtype.name or "complex" in array.dtype.name


def _count(array: Array) -> int:
    """A few large numbers among many small ones, as in probabilities, count as few."""
    magnitudes = np.nan_to_num(np.abs(array).astype(np.float64), posinf=0)
    squares = np.square(magnitudes / (magnitudes.max(initial=0) or 1))
    return math.ceil(float(squares.sum() ** 2 / (np.square(squares).sum() or 1)))


def _error(actual: Any, expected: Any) -> float:
    """Integers and texts must be equal."""
    pairs = zip(_arrays(actual), _arrays(expected))
    exact = all(_is_float(b) or np.array_equal(a, b) for a, b in pairs)
    return relative_error(actual, expected) if exact else math.inf

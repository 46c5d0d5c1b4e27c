"""Compare engines on one model: each in its own process, in turns, with the others paused."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from onnxkiln.difference import relative_error
from onnxkiln.tools.measure.engine import Engine, EngineError

OURS = "onnxkiln"
PEERS = ("onnxruntime", "openvino")
ROUNDS = 6


@dataclass(frozen=True)
class Latency:
    """Seconds for one run, from Python, with NumPy arrays in and out."""

    median: float
    fastest: float
    p90: float
    runs: int


@dataclass
class Result:
    """One engine on one model. `latency` and `error` have an entry for each case."""

    cold_start: float = 0.0
    peak_memory: int = 0
    latency: dict[str, Latency] = field(default_factory=dict)
    error: dict[str, float] = field(default_factory=dict)
    failure: str | None = None


def interleave(engines: Sequence[Engine], seconds: float) -> dict[str, Latency]:
    """Share `seconds` among short turns, so that a slow spell of the machine hits every engine."""
    times: dict[str, list[float]] = {engine.name: [] for engine in engines}
    for _ in range(ROUNDS):
        for engine in engines:
            times[engine.name] += engine.sample(seconds / ROUNDS / len(engines))
    return {
        name: Latency(float(np.median(runs)), min(runs), float(np.percentile(runs, 90)), len(runs))
        for name, runs in times.items()
    }


def compare(
    models: Mapping[str, Path],
    cases: Mapping[str, dict[str, Any]],
    *,
    threads: int,
    seconds: float,
    reference: Path | None = None,
    launches: int = 1,
) -> dict[str, Result]:
    """Time each engine on its file in `models`, for about `seconds` a case in all.

    Errors are measured against ONNX Runtime on `reference`. The cold start is the best of
    `launches` new processes. An engine that fails has a `failure`, and the others go on.
    """
    first = next(iter(cases.values()))
    expected = {}
    if reference:
        with Engine("reference", threads) as engine:
            engine.open(reference, first)
            expected = {case: engine.feed(feeds) for case, feeds in cases.items()}
    results = {name: Result() for name in models}
    with ExitStack() as stack:
        engines = []
        for name, model in models.items():
            result = results[name]
            try:
                starts = [_cold_start(name, threads, model, first) for _ in range(launches - 1)]
                engine = stack.enter_context(Engine(name, threads))
                result.cold_start = min([engine.open(model, first), *starts])
                engines.append(engine)
            except EngineError as error:
                result.failure = str(error)
        for case, feeds in cases.items():
            for engine in list(engines):
                try:
                    outputs = engine.feed(feeds)
                except EngineError as error:
                    results[engine.name].failure = str(error)
                    engines.remove(engine)
                    continue
                if reference:
                    declared = outputs[: len(expected[case])]  # Kept inner tensors follow these.
                    results[engine.name].error[case] = relative_error(declared, expected[case])
            for name, latency in interleave(engines, seconds).items():
                results[name].latency[case] = latency
        for engine in engines:
            results[engine.name].peak_memory = engine.peak_memory()
    return results


def _cold_start(name: str, threads: int, model: Path, feeds: dict[str, Any]) -> float:
    with Engine(name, threads) as engine:
        return engine.open(model, feeds)

"""A model's artifact at an error budget, and its errors on inputs that the compile did not see."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.zoo.cases import Feeds, varied
from onnxkiln.difference import relative_error
from onnxkiln_runtime import InferenceSession


@dataclass(frozen=True)
class Calibration:
    """Errors are against our own float32 artifact, and the worst of their kind."""

    error: float  # On the cases that it was compiled with.
    on_other_cases: float | None
    on_fresh_inputs: float
    size: float  # Of the artifact, over the model's.
    float32_work: float


def case_files(folder: Path) -> list[Path]:
    """The smallest first."""
    return sorted(folder.glob("*.npz"), key=lambda file: (file.stat().st_size, file.name))


def artifact_for(folder: Path, budget: float | None) -> Path:
    return folder / ("model.kiln" if budget is None else f"model-{budget:.3g}.kiln")


def budget_flags(budget: float, samples: Sequence[Path]) -> list[str]:
    return ["--max-error", str(budget), *(f"--inputs={file}" for file in samples)]


def calibration(folder: Path, budget: float, samples: Sequence[Path]) -> Calibration:
    cheap, exact = (InferenceSession(artifact_for(folder, each)) for each in (budget, None))

    def error_on(feeds: Feeds) -> float:
        return relative_error(cheap.run(None, feeds), exact.run(None, feeds))

    cases = {file: dict(np.load(file)) for file in case_files(folder)}
    model_bytes = sum(file.stat().st_size for file in folder.glob("model.onnx*"))
    work = cheap.manifest.precision["work"]
    return Calibration(
        max(error_on(cases[file]) for file in samples),
        max((error_on(x) for file, x in cases.items() if file not in samples), default=None),
        max(error_on(varied(feeds)) for feeds in cases.values()),
        artifact_for(folder, budget).stat().st_size / model_bytes,
        work.get("float32", 0) if work else 1,
    )

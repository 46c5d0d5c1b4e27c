"""The engine whose results count as right: ONNX Runtime if installed, else ONNX's evaluator."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onnx.reference import ReferenceEvaluator

from onnxkiln.measure.worker import open_onnxruntime
from onnxkiln_runtime.errors import Fail


def reference_name() -> str:
    return "onnxruntime" if find_spec("onnxruntime") else "onnx.reference"


def run_reference(model: Path, feeds: dict[str, Any]) -> list[Any]:
    try:
        if reference_name() == "onnxruntime":
            return list(open_onnxruntime(str(model), 0, exact=True)(feeds))
        return list(ReferenceEvaluator(str(model)).run(None, feeds))
    except Exception as error:  # Neither has a base class for its errors.
        raise Fail(f"The reference, {reference_name()}, cannot run the model: {error}") from error

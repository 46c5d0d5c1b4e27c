"""The engine whose results count as right: ONNX Runtime if installed, else ONNX's evaluator."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onnxkiln.tools.measure.worker import open_onnxruntime
from onnxkiln_runtime.errors import Fail


def reference_name() -> str:
    return "onnxruntime" if find_spec("onnxruntime") else "onnx.reference"


class Reference:
    def __init__(self, model: Path) -> None:
        with _as_our_error():
            if reference_name() == "onnxruntime":
                self._run = open_onnxruntime(str(model), 0, exact=True)
            else:
                from onnx.reference import ReferenceEvaluator

                evaluator: Any = ReferenceEvaluator(str(model))
                self._run = partial(evaluator.run, None)

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        with _as_our_error():
            return list(self._run(feeds))


@contextmanager
def _as_our_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Neither has a base class for its errors.
        raise Fail(f"The reference, {reference_name()}, cannot run the model: {error}") from error

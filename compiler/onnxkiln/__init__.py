"""An ahead-of-time compiler for ONNX models, behind ONNX Runtime's API.

Names are imported on first use: TVM takes a second to load, and running a model never needs it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxkiln_runtime import *  # noqa: F403

    from .driver import compile as compile
    from .session import InferenceSession as InferenceSession
    from .tuning.tuner import tune as tune

_HOMES = {
    "compile": ".driver",
    "InferenceSession": ".session",
    "tune": ".tuning.tuner",
}


def _from_home(name: str) -> Any:
    return getattr(import_module(_HOMES[name], __name__), name)


def __getattr__(name: str) -> Any:
    if name == "backend":
        return import_module(".backend", __name__)
    if name in ("compile", "tune"):
        with import_module(".compile_lock", __name__).held():
            return _from_home(name)
    if name in _HOMES:
        return _from_home(name)
    runtime = import_module("onnxkiln_runtime")
    if name == "__all__":
        return sorted({*runtime.__all__, *_HOMES})
    if name in (*runtime.__all__, "__version__"):
        return getattr(runtime, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__getattr__("__all__")]

"""The modules of `onnxruntime` that onnxkiln stands in for. Python finds the rest as usual."""

import os
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module, util
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NoReturn

from . import API_VERSION, PACKAGE

Names = dict[str, Any]

_NEVER_RAISED = (
    "DeviceReset",
    "EngineError",
    "ModelLoadCanceled",
    "ModelLoaded",
    "ModelRequiresCompilation",
    "NoModel",
    "NotFound",
)
# How the names begin that ONNX Runtime's tools import from its native library.
_NATIVE_FUNCTIONS = ("quantize_", "get_all_op", "get_shape_inference_function")
_TOOL_PACKAGES = r"onnxruntime\.(quantization|tools|transformers)\b"


class _Loader(Loader):
    def __init__(self, names: Callable[[], Names]) -> None:
        self._names = names

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._names(), __getattr__=partial(_lacks, module.__name__))


def find_spec(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    if name not in _REPLACED and name not in _SUPPLIED:
        return None
    real = PathFinder.find_spec(name, path)
    if name in _SUPPLIED and real:
        return None
    spec = ModuleSpec(name, _Loader((_REPLACED | _SUPPLIED)[name]), origin=__file__)
    spec.has_location = True
    # The real package's folder, where there is one, keeps its tools importable.
    real_folders = list((real and real.submodule_search_locations) or ())
    spec.submodule_search_locations = real_folders or [
        os.path.join(os.path.dirname(__file__), name)
    ]
    return spec


@cache
def _api() -> Names:
    from onnxkiln_runtime import __all__ as public
    from onnxkiln_runtime import errors
    from onnxkiln_runtime.api.options import NotOnnxWarning

    # ONNX Runtime's tools would go on to read that file as ONNX.
    warnings.filterwarnings("error", category=NotOnnxWarning, module=_TOOL_PACKAGES)
    engine = import_module("onnxkiln" if _has_compiler() else "onnxkiln_runtime")
    names = {name: getattr(engine, name) for name in public}
    names |= {name: kind for name, kind in vars(errors).items() if isinstance(kind, type)}
    names |= {name: type(name, (errors.OnnxKilnError,), {}) for name in _NEVER_RAISED}
    return names | {
        "NotImplemented": errors.Unsupported,
        "__version__": API_VERSION,
        "version": API_VERSION,
        "get_version_string": lambda: API_VERSION,
        "package_name": PACKAGE,
        "cuda_version": "",
    }


def _has_compiler() -> bool:
    """A mere folder of that name, such as a cache, has no origin."""
    spec = util.find_spec("onnxkiln")
    return bool(spec and spec.origin)


def _package_of(*children: str) -> Names:
    """As in ONNX Runtime, importing a package makes these modules its attributes."""
    for child in children:
        import_module(child)
    return _api()


def _backend() -> Names:
    if not _has_compiler():
        raise ImportError("onnxruntime.backend compiles models: install onnxkiln for it")
    backend = import_module("onnxkiln.backend")
    same = ("is_compatible", "prepare", "supports_device")
    return {name: getattr(backend, name) for name in same} | {"run": backend.run_model}


def _io_binding_helper() -> Names:
    from .type_helper import TypeHelper

    return {"TypeHelper": TypeHelper}


def _lacks(module: str, name: str) -> NoReturn:
    # An import statement would drop the message of an AttributeError.
    if name.startswith(_NATIVE_FUNCTIONS):
        raise ImportError(
            f"{name} needs ONNX Runtime's native library, and onnxkiln has taken its place. "
            "Run this step without ONNXKILN_AS_ONNXRUNTIME or install_as_onnxruntime()."
        )
    raise AttributeError(f"module {module!r}, which onnxkiln stands in for, has no {name!r}")


_BINDINGS = [
    f"{PACKAGE}.capi.{name}"
    for name in ("_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state")
]
_REPLACED: dict[str, Callable[[], Names]] = {
    PACKAGE: partial(_package_of, *_BINDINGS),
    f"{PACKAGE}.capi": _api,
    **dict.fromkeys(_BINDINGS, _api),
}
# Only where the real package does not have them.
_SUPPLIED: dict[str, Callable[[], Names]] = {
    f"{PACKAGE}.backend": _backend,
    f"{PACKAGE}.transformers": dict,
    f"{PACKAGE}.transformers.io_binding_helper": _io_binding_helper,
}

"""Puts onnxkiln in the place of onnxruntime, for libraries that import it themselves."""

import sys
import warnings
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import onnxkiln_runtime
from onnxkiln_runtime import errors

from .session import InferenceSession

# Libraries compare this with the release that introduced a feature of the API.
API_VERSION = "1.32.0"
_MODULES = (
    "onnxruntime",
    "onnxruntime.capi",
    "onnxruntime.capi._pybind_state",
    "onnxruntime.capi.onnxruntime_inference_collection",
    "onnxruntime.capi.onnxruntime_pybind11_state",
)
_NEVER_RAISED = ("EngineError", "ModelLoaded", "NoModel", "NotFound")


def install_as_onnxruntime() -> None:
    """From now on `import onnxruntime` gives onnxkiln. Call it before importing such a library."""
    if present := sys.modules.get("onnxruntime"):
        if present.InferenceSession is InferenceSession:
            return
        warnings.warn("Modules that have already imported onnxruntime will keep it", stacklevel=2)
    names = {name: getattr(onnxkiln_runtime, name) for name in onnxkiln_runtime.__all__}
    names |= {name: kind for name, kind in vars(errors).items() if isinstance(kind, type)}
    names |= {name: type(name, (errors.OnnxKilnError,), {}) for name in _NEVER_RAISED}
    names |= {
        "InferenceSession": InferenceSession,
        "NotImplemented": errors.Unsupported,
        "__version__": API_VERSION,
        "get_version_string": lambda: API_VERSION,
    }
    for name in _MODULES:
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module).update(names)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)

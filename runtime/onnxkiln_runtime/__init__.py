"""Runs compiled models behind ONNX Runtime's API, with NumPy alone."""

from importlib import import_module
from typing import TYPE_CHECKING

from .api.descriptions import ModelMetadata, NodeArg
from .api.log import (
    disable_telemetry_events,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from .api.options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    set_global_thread_pool_sizes,
    set_seed,
)
from .api.providers import (
    OrtEpDevice,
    Provider,
    get_all_providers,
    get_available_providers,
    get_device,
    get_ep_devices,
)
from .api.session import InferenceSession
from .errors import OnnxKilnError

if TYPE_CHECKING:
    from .api.custom_ops import CustomOp, ir_op, numpy_op
    from .api.io_binding import IOBinding
    from .api.values import OrtValue
    from .system.hardware import OrtHardwareDevice, OrtHardwareDeviceType

__version__ = "0.1.0"
__all__ = [
    "CustomOp",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OnnxKilnError",
    "OrtEpDevice",
    "OrtHardwareDevice",
    "OrtHardwareDeviceType",
    "OrtValue",
    "Provider",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_ep_devices",
    "ir_op",
    "numpy_op",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]

# Most programs use none of these, and so start sooner without them.
_IMPORTED_ON_USE = {
    "CustomOp": ".api.custom_ops",
    "ir_op": ".api.custom_ops",
    "numpy_op": ".api.custom_ops",
    "IOBinding": ".api.io_binding",
    "OrtValue": ".api.values",
    "OrtHardwareDevice": ".system.hardware",
    "OrtHardwareDeviceType": ".system.hardware",
}


def __getattr__(name: str) -> object:
    if name not in _IMPORTED_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_IMPORTED_ON_USE[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

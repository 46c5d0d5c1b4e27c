"""Runs compiled models behind ONNX Runtime's API, with NumPy alone."""

from importlib import import_module
from typing import TYPE_CHECKING

from .api.descriptions import ModelMetadata, NodeArg
from .api.log import set_default_logger_severity, set_default_logger_verbosity
from .api.model_session import InferenceSession
from .api.options import (
    ExecutionMode,
    ExecutionOrder,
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
from .api.session import Session
from .errors import OnnxKilnError

if TYPE_CHECKING:
    from onnxkiln_alias import install_as_onnxruntime

    from .api.custom_ops import CustomOp, ir_op, numpy_op
    from .api.io_binding import IOBinding
    from .api.memory import (
        OrtAllocatorType,
        OrtDevice,
        OrtDeviceMemoryType,
        OrtDeviceVendorId,
        OrtMemoryInfo,
        OrtMemoryInfoDeviceType,
        OrtMemType,
    )
    from .api.process import (
        disable_telemetry_events,
        enable_telemetry_events,
        get_build_info,
        get_version_string,
        has_collective_ops,
        preload_dlls,
        print_debug_info,
    )
    from .api.values import OrtValue, copy_tensors
    from .system.hardware import OrtHardwareDevice, OrtHardwareDeviceType

__version__ = "0.1.0"
__all__ = [
    "CustomOp",
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OnnxKilnError",
    "OrtAllocatorType",
    "OrtDevice",
    "OrtDeviceMemoryType",
    "OrtDeviceVendorId",
    "OrtEpDevice",
    "OrtHardwareDevice",
    "OrtHardwareDeviceType",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtMemoryInfoDeviceType",
    "OrtValue",
    "Provider",
    "RunOptions",
    "Session",
    "SessionOptions",
    "copy_tensors",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_ep_devices",
    "get_version_string",
    "has_collective_ops",
    "install_as_onnxruntime",
    "ir_op",
    "numpy_op",
    "preload_dlls",
    "print_debug_info",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]

# Most programs use none of these, and so start sooner without them.
_IMPORTED_ON_USE = {
    "onnxkiln_alias": ("install_as_onnxruntime",),
    ".api.custom_ops": ("CustomOp", "ir_op", "numpy_op"),
    ".api.io_binding": ("IOBinding",),
    ".api.memory": (
        "OrtAllocatorType",
        "OrtDevice",
        "OrtDeviceMemoryType",
        "OrtDeviceVendorId",
        "OrtMemoryInfo",
        "OrtMemoryInfoDeviceType",
        "OrtMemType",
    ),
    ".api.process": (
        "disable_telemetry_events",
        "enable_telemetry_events",
        "get_build_info",
        "get_version_string",
        "has_collective_ops",
        "preload_dlls",
        "print_debug_info",
    ),
    ".api.values": ("OrtValue", "copy_tensors"),
    ".system.hardware": ("OrtHardwareDevice", "OrtHardwareDeviceType"),
}


def __getattr__(name: str) -> object:
    for module, names in _IMPORTED_ON_USE.items():
        if name in names:
            value = globals()[name] = getattr(import_module(module, __name__), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

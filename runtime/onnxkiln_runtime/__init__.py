"""Runs compiled models behind ONNX Runtime's API, with NumPy alone."""

from .custom_ops import CustomOp, ir_op, numpy_op
from .descriptions import ModelMetadata, NodeArg
from .errors import OnnxKilnError
from .io_binding import IOBinding
from .log import disable_telemetry_events, set_default_logger_severity, set_default_logger_verbosity
from .options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    set_global_thread_pool_sizes,
    set_seed,
)
from .providers import (
    OrtEpDevice,
    OrtHardwareDevice,
    OrtHardwareDeviceType,
    Provider,
    get_all_providers,
    get_available_providers,
    get_device,
    get_ep_devices,
)
from .session import InferenceSession
from .values import OrtValue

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

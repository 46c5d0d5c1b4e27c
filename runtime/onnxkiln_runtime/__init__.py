"""Runs compiled models behind ONNX Runtime's API, with NumPy alone."""

from .api.custom_ops import CustomOp, ir_op, numpy_op
from .api.descriptions import ModelMetadata, NodeArg
from .api.io_binding import IOBinding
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
    OrtHardwareDevice,
    OrtHardwareDeviceType,
    Provider,
    get_all_providers,
    get_available_providers,
    get_device,
    get_ep_devices,
)
from .api.session import InferenceSession
from .api.values import OrtValue
from .errors import OnnxKilnError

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

"""ONNX Runtime's functions that describe or prepare the whole process."""

import sys

import numpy as np

from ..system import cpu
from .providers import get_available_providers


def get_version_string() -> str:
    version: str = sys.modules["onnxkiln_runtime"].__version__
    return version


def get_build_info() -> str:
    return f"onnxkiln {get_version_string()}, for {cpu.triple()}"


def print_debug_info() -> None:
    print(get_build_info())
    print(f"Python {sys.version.split()[0]}, NumPy {np.__version__}")
    print(f"{cpu.model_name()}, {cpu.usable_cores()} cores: {' '.join(sorted(cpu.features()))}")
    print(f"Providers: {', '.join(get_available_providers())}")


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """An artifact needs no vendor's library, so there is nothing to load."""


def has_collective_ops() -> bool:
    return False


def enable_telemetry_events() -> None:
    """There is no telemetry to turn on."""


def disable_telemetry_events() -> None:
    """There is no telemetry, so this always holds."""

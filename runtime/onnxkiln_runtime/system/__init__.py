"""The operating system and the processor. `current` is the module for this system."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .interface import OperatingSystem

if sys.platform != "linux":
    raise ImportError(f"onnxkiln runs on Linux, and this system is {sys.platform}.")

from . import linux

current: "OperatingSystem" = linux

"""ONNX Runtime's descriptions of where memory lies."""

from __future__ import annotations

from enum import IntEnum

from ..errors import InvalidArgument


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtMemoryInfoDeviceType(IntEnum):
    CPU = 0
    GPU = 1
    FPGA = 2
    NPU = 3


class OrtDeviceMemoryType(IntEnum):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtDeviceVendorId(IntEnum):
    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


_MEMORY_NAMES = {"Cpu": "cpu", "Cuda": "cuda", "WebGPU_Buffer": "webgpu"}


def device_kind(device_type: str, vendor_id: int = -1) -> str:
    """Our name for a device. ONNX Runtime also spells CUDA as a "gpu" of NVIDIA's."""
    return "cuda" if (device_type, vendor_id) == ("gpu", OrtDeviceVendorId.NVIDIA) else device_type


class OrtDevice:
    def __init__(self, kind: str, device_id: int) -> None:
        """Use `make`."""
        if kind not in _MEMORY_NAMES.values():
            raise InvalidArgument(f"A device is one of {[*_MEMORY_NAMES.values()]}, not {kind!r}")
        self.kind, self._device_id = kind, device_id

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        return OrtDevice(device_kind(ort_device_name, vendor_id), device_id)

    def device_id(self) -> int:
        return self._device_id

    def device_type(self) -> int:
        return OrtMemoryInfoDeviceType["CPU" if self.kind == "cpu" else "GPU"]

    def device_vendor_id(self) -> int:
        return OrtDeviceVendorId["NVIDIA" if self.kind == "cuda" else "NONE"]

    def device_mem_type(self) -> int:
        return OrtDeviceMemoryType.DEFAULT


class OrtMemoryInfo:
    def __init__(
        self, name: str, allocator_type: OrtAllocatorType, device_id: int, mem_type: OrtMemType
    ) -> None:
        if name not in _MEMORY_NAMES:
            raise InvalidArgument(f"Memory is named one of {[*_MEMORY_NAMES]}, not {name!r}")
        self.name, self.allocator_type, self.mem_type = name, allocator_type, mem_type
        self.device_id, self.device = device_id, OrtDevice(_MEMORY_NAMES[name], device_id)
        self.device_vendor_id = self.device.device_vendor_id()
        self.device_mem_type = OrtDeviceMemoryType.DEFAULT

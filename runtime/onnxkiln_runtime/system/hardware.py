"""A processor or a GPU, as ONNX Runtime describes one."""

from enum import IntEnum


class OrtHardwareDeviceType(IntEnum):
    CPU = 0
    GPU = 1
    NPU = 2


class OrtHardwareDevice:
    """`metadata` has at least "name" and "features"."""

    def __init__(
        self, type: OrtHardwareDeviceType, vendor: str, metadata: dict[str, str], device_id: int = 0
    ) -> None:
        self.type, self.vendor, self.metadata, self.device_id = type, vendor, metadata, device_id

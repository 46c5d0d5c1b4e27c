"""What a session says about its model, in ONNX Runtime's form."""

from ..execution.ports import type_string
from ..format.manifest import Manifest, Port


class NodeArg:
    def __init__(self, port: Port) -> None:
        self.name = port.name
        self.type = type_string(port)
        self.shape = list(port.shape) if port.kind in ("tensor", "unranked") else []

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


class ModelMetadata:
    def __init__(self, manifest: Manifest) -> None:
        known = manifest.metadata
        self.producer_name: str = known.get("producer_name", "")
        self.graph_name: str = known.get("graph_name", "")
        self.domain: str = known.get("domain", "")
        self.description: str = known.get("description", "")
        self.graph_description: str = known.get("graph_description", "")
        self.version: int = known.get("version", 0)
        self.custom_metadata_map: dict[str, str] = dict(known.get("custom_metadata_map", {}))

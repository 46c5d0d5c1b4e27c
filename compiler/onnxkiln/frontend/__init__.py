"""Turns an ONNX model into the IR."""

from .importer import Imported, declared_manifest, import_model
from .reading.files import Model

__all__ = ["Imported", "Model", "declared_manifest", "import_model"]

"""Turns an ONNX model into the IR."""

from .files import Model
from .importer import Imported, declared_manifest, import_model

__all__ = ["Imported", "Model", "declared_manifest", "import_model"]

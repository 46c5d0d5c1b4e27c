"""Turns an ONNX model into the IR."""

from .files import Model
from .importer import Imported, import_model

__all__ = ["Imported", "Model", "import_model"]

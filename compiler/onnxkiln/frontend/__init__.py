"""Turns an ONNX model into the IR."""

from .importer import Imported, import_model

__all__ = ["Imported", "import_model"]

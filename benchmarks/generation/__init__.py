"""Text generation, against ONNX Runtime and llama.cpp."""

from pathlib import Path

FOLDER = Path.home() / ".cache" / "onnxkiln-generation"

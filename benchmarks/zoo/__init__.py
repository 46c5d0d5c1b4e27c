"""Real ONNX models with realistic inputs, built on demand and never committed."""

from pathlib import Path

MAIN_FOLDER = Path.home() / ".cache" / "onnxkiln-zoo"
HELDOUT_FOLDER = Path.home() / ".cache" / "onnxkiln-heldout"

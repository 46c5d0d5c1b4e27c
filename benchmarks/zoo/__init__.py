"""Real ONNX models with realistic inputs, built on demand and never committed."""

from pathlib import Path

MAIN_FOLDER = Path.home() / ".cache" / "onnxkiln-zoo"
SECOND_FOLDER = Path.home() / ".cache" / "onnxkiln-zoo-second"
PADDED_FOLDER = Path.home() / ".cache" / "onnxkiln-zoo-padded"

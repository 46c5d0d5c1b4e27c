"""Comparisons with other ONNX engines. See README.md in this folder."""

import os

os.environ.pop("ONNXKILN_AS_ONNXRUNTIME", None)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

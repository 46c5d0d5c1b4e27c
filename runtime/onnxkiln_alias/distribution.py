"""What `importlib.metadata` finds for onnxruntime where it is not installed."""

import os
from importlib.metadata import Distribution
from pathlib import Path

from . import API_VERSION, PACKAGE

_METADATA = f"""Metadata-Version: 2.1
Name: {PACKAGE}
Version: {API_VERSION}
Summary: onnxkiln, in the place of ONNX Runtime
"""


class AliasDistribution(Distribution):
    def read_text(self, filename: str) -> str | None:
        return _METADATA if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path

"""The packages of the `tune` extra."""

from importlib.util import find_spec

from onnxkiln_runtime.errors import Unsupported


def require_extra(package: str) -> None:
    if not find_spec(package):
        raise Unsupported(f"Tuning needs {package}: pip install 'onnxkiln[tune]'")

"""Environments for the programs. None holds the real onnxruntime, which lies in a folder apart."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[2]
ZOO_BUILDER = Path("~/.cache/onnxkiln-zoo-venv").expanduser()

# sympy, networkx and jinja2 are for PyTorch.
HUGGING_FACE = [
    "optimum-onnx==0.1.*",
    "sentence-transformers==5.7.*",
    "sympy",
    "networkx",
    "jinja2",
]
HUGGING_FACE_PROGRAMS = [
    "feature_extraction",
    "classification_pipeline",
    "causal_generation",
    "causal_generation_with_io_binding",
    "t5",
    "whisper",
    "sentence_transformers",
]
APPLICATIONS = {
    "piper": "piper-tts==1.8.*",
    "fastembed": "fastembed==0.10.*",
    "magika": "magika==1.0.*",
    "faster_whisper": "faster-whisper==1.2.*",
    "rapidocr": "rapidocr==3.10.*",
    "kokoro_onnx": "kokoro-onnx==0.6.*",
    "silero_vad": "silero-vad==6.3.*",  # Last, since it leaves PyTorch one thread.
}
# With this checkout's own versions of these, the compiler finds the same entries in the cache.
_SAME_VERSIONS = ("ml_dtypes", "numpy", "onnx", "ziglang")


def _uv(*arguments):
    subprocess.run(["uv", "-q", *map(str, arguments)], check=True)


def create(folder, requirements):
    """Gives its Python. PyTorch is the zoo builder's, which spares a download of gigabytes."""
    _uv("venv", "--clear", "--python", sys.executable, folder)
    (excluded := folder / "excluded.txt").write_text("onnxruntime\ntorch\n")
    install = ("pip", "install", "--python", folder)
    pins = [f"{name}=={version(name)}" for name in _SAME_VERSIONS]
    _uv(*install, "--excludes", excluded, "--editable", f"{ROOT}[cuda]", *pins, *requirements)
    _uv(
        *install, "--no-deps", "--target", folder / "real", f"onnxruntime=={version('onnxruntime')}"
    )
    [packages] = folder.glob("lib/*/site-packages")
    for part in ZOO_BUILDER.glob("lib/*/site-packages/*torch*"):
        (packages / part.name).symlink_to(part)
    return folder / "bin" / "python"


def variables(python, *, alias, real):
    """Whether onnxkiln stands in, and whether the real package is installed."""
    real_folder = str(python.parents[1] / "real")
    return {"ONNXKILN_AS_ONNXRUNTIME": str(int(alias)), "PYTHONPATH": real_folder if real else ""}

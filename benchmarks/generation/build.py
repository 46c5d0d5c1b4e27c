"""Build the generation benchmark's models, and llama.cpp. Run it in the zoo's environment."""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from benchmarks.generation import FOLDER

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each tool gets a folder of its own, because they need different releases of transformers.
GENAI = ["onnxruntime-genai==0.18.0"]
OLDER_TRANSFORMERS = [
    *("transformers==4.57.6", "tokenizers==0.22.2", "huggingface-hub==0.36.2"),
    *("requests", "urllib3", "certifi", "charset-normalizer", "sentencepiece"),
]
OPTIMUM = ["optimum==2.1.0", "optimum-onnx==0.1.0", *OLDER_TRANSFORMERS]
LLAMA = "llama-cpp-python"
LLAMA_VERSION = "0.3.36"


def python(*arguments: object, **environment: str) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, env=os.environ | environment)


def python_with(packages: list[str], *arguments: object) -> None:
    with tempfile.TemporaryDirectory() as folder:
        python("-m", "pip", "install", "-qq", "--no-deps", "--target", folder, *packages)
        python(*arguments, PYTHONPATH=folder)


def checkpoint(repository: str) -> str:
    return snapshot_download(repository, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def genai(out: Path) -> None:
    with tempfile.TemporaryDirectory() as cache:
        paths = ("-i", checkpoint(SMOLLM), "-o", out, "-c", cache)
        python_with(
            GENAI, "-m", "onnxruntime_genai.models.builder", *paths, "-p", "int4", "-e", "cpu"
        )


def optimum(repository: str, task: str, out: Path) -> None:
    model = ("-m", checkpoint(repository), "--task", f"{task}-with-past")
    python_with(OPTIMUM, "-m", "optimum.exporters.onnx", *model, out)


def llama_cpp(out: Path) -> None:
    """Its library, for this CPU, with its Python bindings and the model in Q4_0."""
    with tempfile.TemporaryDirectory() as name:
        folder, pip = Path(name), ("-m", "pip", "-qq")
        release = f"{LLAMA}=={LLAMA_VERSION}"
        python(*pip, "download", "--no-deps", "--no-binary", LLAMA, "--dest", folder, release)
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
        package = next(folder.glob("*/vendor")).parent
        source, build = package / "vendor" / "llama.cpp", folder / "build"
        unneeded = ("COMMON", "TOOLS", "TESTS", "EXAMPLES", "SERVER", "APP")
        options = [f"-DLLAMA_BUILD_{part}=OFF" for part in unneeded]
        options += ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON"]
        subprocess.run(["cmake", "-S", source, "-B", build, *options], check=True)
        subprocess.run(["cmake", "--build", build, "--target", "llama"], check=True)
        shutil.copytree(package / "llama_cpp", out / "llama_cpp")
        shutil.copytree(build / "bin", out / "llama_cpp" / "lib", symlinks=True)
        python(*pip, "install", "--target", out, "diskcache", "jinja2", "typing-extensions")
        convert, wide = source / "convert_hf_to_gguf.py", folder / "wide.gguf"
        python_with(OLDER_TRANSFORMERS, convert, checkpoint(SMOLLM), "--outfile", wide)
        python("-c", QUANTIZE, wide, out / "smollm2.gguf", PYTHONPATH=str(out))


QUANTIZE = """
import os, sys, llama_cpp
options = llama_cpp.llama_model_quantize_default_params()
options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
sys.exit(llama_cpp.llama_model_quantize(*map(os.fsencode, sys.argv[1:]), options))
"""


def tokens(out: Path) -> None:
    """English prose, from Python's own manual, as each model's tokens."""
    out.mkdir()
    text = " ".join(f"{topics['objects']} {topics['execmodel']} {topics['types']}".split())
    for name in ("smollm2", "t5-small"):
        tokenizer = Tokenizer.from_file(str(out.parent / name / "tokenizer.json"))
        np.save(out / f"{name}.npy", tokenizer.encode(text).ids[:4096])


PARTS: dict[str, Callable[[Path], None]] = {
    "smollm2-int4": genai,
    "smollm2": partial(optimum, SMOLLM, "text-generation"),
    "whisper-tiny": partial(optimum, "openai/whisper-tiny", "automatic-speech-recognition"),
    "t5-small": partial(optimum, "google-t5/t5-small", "text2text-generation"),
    "tokens": tokens,
    "llama-cpp": llama_cpp,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.generation.build", description=__doc__
    )
    parser.add_argument("--out", type=Path, default=FOLDER)
    folder = parser.parse_args().out
    folder.mkdir(parents=True, exist_ok=True)
    for name, build in PARTS.items():
        if not (folder / name).exists():
            shutil.rmtree(unfinished := folder / f"{name}.part", ignore_errors=True)
            build(unfinished)
            unfinished.rename(folder / name)
        print(f"ready: {name}", flush=True)


if __name__ == "__main__":
    main()

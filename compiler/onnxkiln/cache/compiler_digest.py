"""Tells this installation of the compiler from any that might make other code."""

import os
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec

from xxhash import xxh3_128

_OWN_PACKAGES = ("onnxkiln", "onnxkiln_passes", "onnxkiln_runtime")
# What defines operators, folds constants, generates code and links: each package's distribution.
_DEPENDENCIES = {
    "ml_dtypes": "ml_dtypes",
    "numpy": "numpy",
    "nvidia": "nvidia_cuda_nvrtc",
    "onnx": "onnx",
    "tvm": "apache_tvm",
    "tvm_ffi": "apache_tvm_ffi",
    "ziglang": "ziglang",
}


@cache
def compiler_digest() -> str:
    """Of our files' contents, since a version would not tell apart two installs from Git."""
    digest = xxh3_128(repr(sorted(_releases())).encode())
    for package in _OWN_PACKAGES:
        for root in _folders(package):
            for path in sorted(_sources(root)):
                with open(path, "rb", buffering=0) as file:
                    digest.update(os.fsencode(path.removeprefix(root)) + b"\0" + file.read())
    return digest.hexdigest()


def _folders(package: str) -> list[str]:
    spec = find_spec(package)
    return list((spec and spec.submodule_search_locations) or ())


def _sources(root: str) -> Iterator[str]:
    for folder, inner, names in os.walk(root):
        inner[:] = [name for name in inner if name != "__pycache__"]
        yield from (os.path.join(folder, name) for name in names if not name.startswith("."))


def _releases() -> set[str]:
    """Such as `onnx-1.24.0.dist-info`. Importing importlib.metadata takes longer than a hit."""
    homes = {os.path.dirname(folder) for package in _DEPENDENCIES for folder in _folders(package)}
    prefixes = tuple(f"{distribution}-" for distribution in _DEPENDENCIES.values())
    return {name for home in homes for name in os.listdir(home) if name.startswith(prefixes)}

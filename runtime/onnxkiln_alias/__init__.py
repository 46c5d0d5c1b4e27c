"""Puts onnxkiln in the place of onnxruntime, for programs that import it themselves.

`onnxkiln.pth` runs this as Python starts. So it is a package apart from the runtime, and loads
nothing, NumPy least of all, until a program asks for onnxruntime.
"""

import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec

VARIABLE = "ONNXKILN_AS_ONNXRUNTIME"
PACKAGE = "onnxruntime"
# Libraries compare this with the release that introduced a feature of the API.
API_VERSION = "1.32.0"


class ModuleFinder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if not _is_within_package(name):
            return None
        from .modules import find_spec

        return find_spec(name, path)


class MetadataFinder:
    """Last in line, so a real distribution wins. Only a search by name finds it: pip's does not."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        return None

    @staticmethod
    def find_distributions(context: object = None) -> Iterator[object]:
        if getattr(context, "name", None) == PACKAGE:
            from .distribution import AliasDistribution

            yield AliasDistribution()


def install_as_onnxruntime() -> None:
    """From now on `import onnxruntime` gives onnxkiln, here and in child processes."""
    os.environ[VARIABLE] = "1"
    if ModuleFinder in sys.meta_path:
        return
    if sys.modules.get(PACKAGE):
        warnings.warn("Modules that have already imported onnxruntime will keep it", stacklevel=2)
    _forget_modules()
    sys.meta_path[:] = [ModuleFinder, *sys.meta_path, MetadataFinder]


def uninstall() -> None:
    """For a program that compares onnxkiln with the real onnxruntime."""
    os.environ.pop(VARIABLE, None)
    if ModuleFinder in sys.meta_path:
        sys.meta_path.remove(ModuleFinder)
        sys.meta_path.remove(MetadataFinder)
        _forget_modules()


def _is_within_package(name: str) -> bool:
    return name.partition(".")[0] == PACKAGE


def _forget_modules() -> None:
    for name in filter(_is_within_package, list(sys.modules)):
        del sys.modules[name]

"""Checks that the compile-time options of a session agree with an artifact that is already made."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import InvalidArgument
from ..format.artifact import Artifact
from ..format.manifest import Manifest

_DEFAULTS: dict[str, Any] = {
    "opt_level": 3,
    "parallel": False,
    "mem_pattern": True,
    "skip_padding": False,
}
_SESSION_NAMES = {
    "opt_level": "graph_optimization_level",
    "parallel": "execution_mode",
    "mem_pattern": "enable_mem_pattern",
    "skip_padding": "skip_padding",
}


def check_agreement(artifact: Artifact, wanted: Mapping[str, Any]) -> None:
    for option, argument in _conflicts(artifact.manifest, wanted):
        raise InvalidArgument(
            f"{option} acts at compile time, and {artifact.name} was compiled otherwise. Leave it "
            f"unset, or recompile with onnxkiln.compile(model, output, {argument})."
        )


def _conflicts(manifest: Manifest, wanted: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    compiled = _DEFAULTS | manifest.options
    for key, option in _SESSION_NAMES.items():
        if key in wanted and wanted[key] != compiled[key]:
            yield option, f"{key}={wanted[key]}"
    # As in ONNX Runtime, a size that the model does not have may be overridden to no effect.
    free = [
        (size, denotation.lower())
        for port in manifest.inputs
        for size, denotation in zip(port.shape, port.denotations or [""] * len(port.shape))
        if not isinstance(size, int)
    ]
    names, denotations = {name for name, _ in free}, {denotation for _, denotation in free}
    for key, still_free in (("dims", names), ("denotations", denotations)):
        spell = str if key == "dims" else str.lower
        fixed = {spell(name): size for name, size in (compiled.get(key) or {}).items()}
        for name, size in wanted.get(key, {}).items():
            if fixed.get(spell(name), None if spell(name) in still_free else size) != size:
                yield f"The override of size {name!r}", f"{key}={{{name!r}: {size}}}"

"""The InferenceSession that compiles an ONNX model on first use."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxkiln_runtime
from onnxkiln_runtime.api.log import Log
from onnxkiln_runtime.api.model_session import RanksDecide
from onnxkiln_runtime.api.providers import Choice, Options, Providers
from onnxkiln_runtime.baked.labels import OPTIONS_VARIABLE
from onnxkiln_runtime.errors import Unsupported
from onnxkiln_runtime.format.artifact import Artifact, Source
from onnxkiln_runtime.format.artifact import is_artifact as is_artifact
from onnxkiln_runtime.format.manifest import Manifest

from .cache.store import cached_artifact, note_declared
from .options import CompileOptions
from .ranks import UnknownRank


class InferenceSession(onnxkiln_runtime.InferenceSession):
    def _open_model(
        self,
        request: Mapping[str, Any],
        providers: Providers | None,
        provider_options: Sequence[Options] | None,
    ) -> tuple[Artifact, Choice]:
        options = self._with_variable(request)
        choice = self._choose(options.get("target"), providers, provider_options)
        options["target"] = choice.target
        try:
            return compiled(self._source, options, self._log, request), choice
        except UnknownRank as error:
            try:
                declared = _declared_manifest(self._source, options)
            except Unsupported:  # It does not even say what its outputs are.
                raise error from None
        note_declared(self._source, request, declared)
        raise RanksDecide(declared, choice)

    def _with_variable(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """$ONNXKILN_OPTIONS overrides the session's options, but not its `compile_options`."""
        if not os.environ.get(OPTIONS_VARIABLE):
            return dict(request)
        from .flags.variable import options_of_variable

        flags = options_of_variable()
        options = {**request, **flags, **self._overrides}
        for key in ("dims", "shapes"):
            if key in flags or key in request:
                sources = (request, flags, self._overrides)
                options[key] = {k: v for one in sources for k, v in one.get(key, {}).items()}
        if "dims" in flags:  # The variable serves all of a program's models.
            options["strict_dims"] = False
        return options


def compiled(
    model: Source, options: Mapping[str, Any], log: Log, request: Mapping[str, Any] | None = None
) -> Artifact:
    """The model's artifact, through the cache. Only a miss imports the compiler.

    A thin runtime will find it for a session that makes the same `request`.
    """

    def write(path: Path, progress: Any) -> None:
        from . import compile_lock

        with compile_lock.held():
            from .driver import compile

            compile(model, path, **{"progress": progress, **options})

    return cached_artifact(model, options, write, log, request)


def _declared_manifest(model: Source, options: Mapping[str, Any]) -> Manifest:
    from . import compile_lock

    chosen = CompileOptions(**{key: options[key] for key in options.keys() - {"progress"}})
    with compile_lock.held():
        from .frontend import declared_manifest

        return declared_manifest(model, chosen)

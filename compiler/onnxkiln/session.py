"""The InferenceSession that also takes ONNX models, which it compiles on first use."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import onnxkiln_runtime
from onnxkiln_runtime.artifact import ZIP_MAGIC, Artifact, Source
from onnxkiln_runtime.errors import InvalidArgument, NoSuchFile
from onnxkiln_runtime.providers import Choice, Options, Providers, choose, lack_of, provider_name


class InferenceSession(onnxkiln_runtime.InferenceSession):
    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: onnxkiln_runtime.SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Options] | None = None,
        *,
        compile_options: Mapping[str, Any] | None = None,
        **unknown: object,
    ) -> None:
        """`compile_options` are keywords of `onnxkiln.compile`, and override `sess_options`."""
        self._overrides = dict(compile_options or {})
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **unknown)

    def _compile_options(self) -> dict[str, Any]:
        # One SessionOptions often serves several models, with the sizes of them all.
        lenient = {} if "dims" in self._overrides else {"strict_dims": False}
        return super()._compile_options() | lenient | self._overrides

    def _open(
        self, providers: Providers | None, provider_options: Sequence[Options] | None
    ) -> tuple[Artifact, Choice]:
        if is_artifact(self._source):
            return super()._open(providers, provider_options)
        from .cache import compiled

        options = self._compile_options()
        asked = options.get("target")
        wanted = providers or [provider_name(asked or "cpu")]
        choice = choose(wanted, provider_options, None, self._log, software=bool(asked))
        if asked and asked != choice.target:
            cause = lack_of(asked) or "it is not the provider's"
            raise InvalidArgument(f"Target {asked!r} is not available: {cause}")
        return compiled(self._source, options | {"target": choice.target}, self._log), choice


def is_artifact(source: Source) -> bool:
    if isinstance(source, bytes):
        return source.startswith(ZIP_MAGIC)
    try:
        with open(source, "rb") as file:
            return file.read(len(ZIP_MAGIC)) == ZIP_MAGIC or os.fspath(source).endswith(".kiln")
    except OSError as error:
        raise NoSuchFile(f"Cannot read {os.fspath(source)}: {error.strerror}") from error

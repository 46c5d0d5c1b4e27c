"""The InferenceSession that also takes ONNX models, which it compiles on first use."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import onnxkiln_runtime
from onnxkiln_runtime.api.log import Log
from onnxkiln_runtime.api.options import RunOptions
from onnxkiln_runtime.api.providers import (
    Choice,
    Options,
    Providers,
    choose,
    lack_of,
    provider_name,
)
from onnxkiln_runtime.api.session import Feed
from onnxkiln_runtime.errors import InvalidArgument, NoSuchFile, Unsupported
from onnxkiln_runtime.execution.ports import type_string
from onnxkiln_runtime.format.artifact import ZIP_MAGIC, Artifact, Source

from .options import CompileOptions
from .ranks import UnknownRank, ranks_in_feed

if TYPE_CHECKING:
    from onnxkiln_runtime.api.profiling import StepTime


class InferenceSession(onnxkiln_runtime.InferenceSession):
    _by_ranks: dict[tuple[int, ...], Self] | None = None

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

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Options] | None = None
    ) -> None:
        """A model with an input of unknown rank is compiled later, for the ranks of each run."""
        try:
            super().set_providers(providers, provider_options)
        except UnknownRank as error:
            from . import compile_lock
            from .frontend import declared_manifest

            options = CompileOptions(**self._compile_options())
            try:
                with compile_lock.held():
                    manifest = declared_manifest(self._source, options)
            except Unsupported:  # It does not even say what its outputs are.
                raise error from None
            self._adopt(None, manifest, self._choose(providers, provider_options))
            if not isinstance(self._source, bytes):
                self._source = os.path.abspath(self._source)
            self._by_ranks = {}
        else:
            self._by_ranks = None

    def _for_ranks_of(self, feed: Feed) -> Self:
        """A session like this one, whose inputs have the ranks of those in `feed`."""
        assert self._by_ranks is not None
        ranks = ranks_in_feed(self.manifest.inputs, feed)
        if (session := self._by_ranks.get(key := tuple(ranks.values()))) is None:
            session = copy.copy(self)
            shapes = {name: [None] * rank for name, rank in ranks.items()}
            shapes |= self._overrides.get("shapes", {})
            session._overrides = self._overrides | {"shapes": shapes}
            session.set_providers([provider_name(self._choice.target)], [self._choice.options])
            self._by_ranks[key] = session
        session._profiler = self._profiler
        return session

    def _run_with(self, feed: Feed, run_options: RunOptions | None, offers: int = 0) -> list[Any]:
        if self._by_ranks is None:
            return super()._run_with(feed, run_options, offers)
        session = self._for_ranks_of(feed)
        # A binding lays out its buffers by the declared outputs.
        for declared, port in (
            zip(self.manifest.outputs, session.manifest.outputs) if offers else ()
        ):
            if (declared.kind, type_string(declared)) != (port.kind, type_string(port)):
                raise UnknownRank(f"Binding output {port.name!r} needs the compile option `shapes`")
        return session._run_with(feed, run_options, offers)

    def profile(self, input_feed: Feed) -> list[StepTime]:
        if self._by_ranks is None:
            return super().profile(input_feed)
        return self._for_ranks_of(input_feed).profile(input_feed)

    def close(self) -> None:
        self._by_ranks = None
        super().close()

    def _compile_options(self) -> dict[str, Any]:
        options = super()._compile_options()
        # One SessionOptions often serves several models, with the sizes of them all.
        if "dims" in options and "dims" not in self._overrides:
            options["strict_dims"] = False
        return options | self._overrides

    def _open(
        self, providers: Providers | None, provider_options: Sequence[Options] | None
    ) -> tuple[Artifact, Choice]:
        if is_artifact(self._source):
            return super()._open(providers, provider_options)
        choice = self._choose(providers, provider_options)
        options = self._compile_options() | {"target": choice.target}
        return compiled(self._source, options, self._log), choice

    def _choose(
        self, providers: Providers | None, provider_options: Sequence[Options] | None
    ) -> Choice:
        asked = self._overrides.get("target")
        wanted = providers or [provider_name(asked or "cpu")]
        choice = choose(wanted, provider_options, None, self._log, software=bool(asked))
        if asked and asked != choice.target:
            cause = lack_of(asked) or "it is not the provider's"
            raise InvalidArgument(f"Target {asked!r} is not available: {cause}")
        return choice


def compiled(model: Source, options: Mapping[str, Any], log: Log) -> Artifact:
    """The model's artifact, through the cache. Only a miss imports the compiler."""
    from .cache.store import cached_artifact

    def write(path: Path) -> None:
        from . import compile_lock

        with compile_lock.held():
            from .driver import compile

            compile(model, path, **options)

    return cached_artifact(model, options, write, log)


def is_artifact(source: Source) -> bool:
    if isinstance(source, bytes):
        return source.startswith(ZIP_MAGIC)
    try:
        with open(source, "rb") as file:
            return file.read(len(ZIP_MAGIC)) == ZIP_MAGIC or os.fspath(source).endswith(".kiln")
    except OSError as error:
        raise NoSuchFile(f"Cannot read {os.fspath(source)}: {error.strerror}") from error

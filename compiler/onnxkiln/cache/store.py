"""The cache of compiled models. A hit imports neither onnx nor TVM."""

from __future__ import annotations

import fcntl
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from onnxkiln_runtime.api.log import INFO, Log
from onnxkiln_runtime.errors import Fail, InvalidArgument, InvalidArtifact, NoSuchFile
from onnxkiln_runtime.format.artifact import Artifact, Source
from onnxkiln_runtime.system.atomic_file import PARTIAL_SUFFIX

from .directory import cache_directory
from .files import mark_used
from .key import cache_key

DEFAULT_LIMIT_MB = 10_000
LONGEST_COMPILE_SECONDS = 3600


def cached_artifact(
    model: Source, options: Mapping[str, Any], write: Callable[[Path], None], log: Log
) -> Artifact:
    """The artifact of `model`. If the cache lacks it or holds a damaged one, `write` makes it."""
    name = "<bytes>" if isinstance(model, bytes) else os.fspath(model)
    folder = cache_directory() / "artifacts"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        find_key = partial(cache_key, model, options, folder)
        key = find_key()
        if not (artifact := _find(folder, key)):
            with _locked(folder / f"{key}.lock") if key else nullcontext():
                if not (artifact := _find(folder, key)):
                    log.write(INFO, f"Compiling {name}")
                    artifact = _add(folder, key, write, find_key)
    except OSError as error:
        raise Fail(
            f"Cannot compile {name} into the cache: {error}. $ONNXKILN_CACHE sets its folder."
        ) from error
    artifact.name = name
    return artifact


def _find(folder: Path, key: str | None) -> Artifact | None:
    if key is None:
        return None
    try:
        artifact = Artifact(path := folder / f"{key}.kiln")
    except (NoSuchFile, InvalidArtifact):
        return None
    mark_used(path)
    return artifact


def _add(
    folder: Path, key: str | None, write: Callable[[Path], None], find_key: Callable[[], str | None]
) -> Artifact:
    draft = folder / f"{os.urandom(16).hex()}{PARTIAL_SUFFIX}"
    try:
        write(draft)
        prune()
        artifact = Artifact(draft)  # Once open, it is safe from another process's pruning.
        if key and key == find_key():  # The model may have changed meanwhile.
            draft.replace(folder / f"{key}.kiln")
        return artifact
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Spares other processes the same compile. The lock dies with its process."""
    with open(path, "w") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def prune() -> None:
    """Removes the files used longest ago, until the cache fits `$ONNXKILN_CACHE_MB`."""
    limit = os.environ.get("ONNXKILN_CACHE_MB") or str(DEFAULT_LIMIT_MB)
    if not limit.isdecimal():
        raise InvalidArgument(f"$ONNXKILN_CACHE_MB must be a whole number, not {limit!r}")
    files = sorted(_cached_files())
    excess = sum(size for _, size, _ in files) - int(limit) * 10**6
    for used, size, path in files:
        recent = time.time() - used < LONGEST_COMPILE_SECONDS
        abandoned = path.endswith(PARTIAL_SUFFIX) and not recent
        # A compile in another process may be about to read a recent kernel or draft.
        if abandoned or (excess > 0 and (path.endswith(".kiln") or not recent)):
            Path(path).unlink(missing_ok=True)
            excess -= size


def prune_now_and_then() -> None:
    """For compiles that add only kernels. Listing a full cache takes longer than a small one."""
    _prune_once(cache_directory(), int(time.monotonic()) // 60)


@lru_cache(maxsize=1)
def _prune_once(*_: object) -> None:
    prune()


def _cached_files() -> Iterator[tuple[float, int, str]]:
    """Only files named by a digest, in case the cache shares its folder with the user's own."""
    for part in ("artifacts", "kernels"):
        for folder, _, names in os.walk(cache_directory() / part):
            for name in filter(re.compile("[0-9a-f]{16}").search, names):
                with suppress(FileNotFoundError):
                    status = os.stat(path := os.path.join(folder, name))
                    yield max(status.st_atime, status.st_mtime), status.st_size, path

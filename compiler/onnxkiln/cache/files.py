"""Small files in the cache. Each ends in a digest of its name and content, so damage is a miss."""

import os
import time
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_128_digest

from onnxkiln_runtime.errors import Fail
from onnxkiln_runtime.system.atomic_file import atomic_file

_DIGEST_BYTES = 16


def read_cached(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content = stored[:-_DIGEST_BYTES]
    if stored[-_DIGEST_BYTES:] != _digest(path, content):
        return None
    mark_used(path)
    return content


def write_cached(path: Path, content: bytes) -> None:
    with suppress(OSError, Fail):  # A read-only cache only costs time.
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as file:
            file.write(content + _digest(path, content))


def mark_used(path: Path) -> None:
    """Sets the time of access alone. A new time of writing would alarm sessions that map it."""
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))


def _digest(path: Path, content: bytes) -> bytes:
    return xxh3_128_digest(os.fsencode(path.name) + content)

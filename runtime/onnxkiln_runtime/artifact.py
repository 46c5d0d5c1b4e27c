"""The `.kiln` file: an uncompressed ZIP whose weights can be mapped where they lie."""

from __future__ import annotations

import json
import mmap
import os
import struct
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from .errors import InvalidArtifact, NoSuchFile
from .manifest import FORMAT_VERSION, Manifest

MANIFEST, CODE, PADDING, WEIGHTS = "manifest.json", "code.so", "padding", "weights.bin"
ZIP_MAGIC = b"PK\x03\x04"
LFS_MAGIC = b"version https://git-lfs"
MOST_MANIFEST_BYTES = 1 << 30
PAGE, HUGE_PAGE = 4096, 2 << 20

_HEADER = struct.Struct("<4s4xH4xIIIHH")
_ZIP64_SIZE = struct.Struct("<4xQ8x")
_END_MAGIC, _END_BYTES = b"PK\x05\x06", 22

Source = str | os.PathLike[str] | bytes


class Member(NamedTuple):
    data: memoryview
    checksum: int


class Artifact:
    """An opened artifact. Its manifest and code are checked; its weights are read on demand."""

    def __init__(self, source: Source) -> None:
        self.name = "<bytes>" if isinstance(source, bytes) else os.fspath(source)
        self.content = memoryview(source if isinstance(source, bytes) else _map(self.name))
        try:
            self._members = self._find_members()
            self.manifest = self._read_manifest()
            self.code = self._checked(CODE)
            self.weights = self._members[WEIGHTS].data
        except (struct.error, LookupError, TypeError, ValueError, AttributeError) as error:
            raise self._damaged(f"{type(error).__name__}: {error}") from error
        except RecursionError as error:
            raise self._damaged("its manifest is nested too deeply") from error
        if len(self.weights) != self.manifest.weights_size:
            raise self._damaged("its weights have the wrong size")

    def check(self) -> None:
        """Verifies every checksum, which reads the whole file."""
        for name in self._members:
            self._checked(name)

    def _damaged(self, cause: str) -> InvalidArtifact:
        return InvalidArtifact(f"{self.name} is damaged ({cause}). Copy or compile it again.")

    def _find_members(self) -> dict[str, Member]:
        # Importing zipfile would take longer than all the rest of loading.
        content, members, at = self.content, {}, 0
        if content[: len(LFS_MAGIC)] == LFS_MAGIC:
            raise InvalidArtifact(f"{self.name} is a Git LFS pointer. Run `git lfs pull`.")
        if content[:4] != ZIP_MAGIC:
            raise InvalidArtifact(
                f"{self.name} is not an onnxkiln artifact. If it is an ONNX model, compile it "
                "with `onnxkiln compile`, or open it with onnxkiln.InferenceSession."
                if content
                else f"{self.name} is empty."
            )
        if content[-_END_BYTES:][:4] != _END_MAGIC:
            raise self._damaged("it is cut short")
        while content[at : at + 4] == ZIP_MAGIC:
            _, method, checksum, size, _, name_bytes, extra_bytes = _HEADER.unpack_from(content, at)
            at += _HEADER.size + name_bytes
            name = str(content[at - name_bytes : at], "utf-8")
            if size == 0xFFFFFFFF:
                (size,) = _ZIP64_SIZE.unpack_from(content, at)
            at += extra_bytes + size
            if method or at > len(content):
                raise self._damaged(f"{name!r} is compressed or cut short")
            members[name] = Member(content[at - size : at], checksum)
        return members

    def _checked(self, name: str) -> memoryview:
        data, checksum = self._members[name]
        if zlib.crc32(data) != checksum:
            raise self._damaged(f"the checksum of {name} is wrong")
        return data

    def _read_manifest(self) -> Manifest:
        if len(self._members[MANIFEST].data) > MOST_MANIFEST_BYTES:
            raise self._damaged(f"its manifest is over {MOST_MANIFEST_BYTES} bytes")
        document = json.loads(bytes(self._checked(MANIFEST)))
        if document["format_version"] > FORMAT_VERSION:
            raise InvalidArtifact(
                f"{self.name} has format version {document['format_version']}, and this runtime "
                f"reads up to {FORMAT_VERSION}. Upgrade onnxkiln, or compile the model again."
            )
        return Manifest.from_document(document)


def _map(path: str) -> mmap.mmap | bytes:
    try:
        with open(path, "rb") as file:
            if not os.fstat(file.fileno()).st_size:
                return b""
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise NoSuchFile(f"Cannot read {path}: {error.strerror}") from error


def write_artifact(
    path: str | os.PathLike[str],
    manifest: Manifest,
    code: bytes,
    weights: Iterable[np.ndarray[Any, Any] | bytes],
) -> None:
    """Writes the file atomically. The chunks of `weights` follow each other with no gap."""
    import zipfile

    from .atomic_file import atomic_file

    alignment = HUGE_PAGE if manifest.weights_size >= 4 * HUGE_PAGE else PAGE
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(MANIFEST), manifest.to_json())
        archive.writestr(zipfile.ZipInfo(CODE), code)
        headers = 2 * _HEADER.size + len(PADDING) + len(WEIGHTS) + _ZIP64_SIZE.size
        archive.writestr(zipfile.ZipInfo(PADDING), bytes(-(file.tell() + headers) % alignment))
        with archive.open(zipfile.ZipInfo(WEIGHTS), "w", force_zip64=True) as member:
            for chunk in weights:
                member.write(chunk if isinstance(chunk, bytes) else np.ravel(chunk).view("u1").data)
        written = archive.getinfo(WEIGHTS).file_size
        if written != manifest.weights_size:
            raise ValueError(f"{written} bytes of weights, but {manifest.weights_size} declared")

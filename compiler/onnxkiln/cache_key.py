"""Digests everything that decides an artifact: model, external data, options, CPU and compiler."""

from __future__ import annotations

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onnxkiln_runtime import __version__, cpu
from onnxkiln_runtime.artifact import Source
from onnxkiln_runtime.atomic_file import atomic_file
from onnxkiln_runtime.errors import Fail, OnnxKilnError
from onnxkiln_runtime.providers import hardware

# A file changed this recently might change again without a new time stamp.
SETTLED_SECONDS = 2
ALWAYS_READ_BYTES = 1 << 18


def cache_key(model: Source, options: Mapping[str, Any], notes: Path) -> str | None:
    """None if the result must not be cached. `notes` keeps facts that are slow to find again."""
    custom_ops = options.get("custom_ops", ())
    # What a Python function over IR will do cannot be digested, and a dump needs a compile.
    if options.get("dump_ir") or any(not op.results for op in custom_ops):
        return None
    content = _bytes_digest(model) if isinstance(model, bytes) else _file_digest(model, notes)
    external = []
    if not isinstance(model, bytes):
        locations = _noted(notes / f"{content}.external", lambda: _external_locations(model))
        external = [_file_digest(Path(model).parent / location, notes) for location in locations]
    described = dict(options) | {
        "custom_ops": sorted((op.name, op.results) for op in custom_ops),
        "records": options.get("records") and _file_digest(options["records"], notes),
    }
    gpus = [] if options["target"] == "cpu" else [d.metadata for d in hardware(options["target"])]
    machine = [cpu.triple(), cpu.model_name(), sorted(cpu.features()), gpus]
    return _digest([content, external, described, machine, _compiler_digest()])


def _bytes_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _digest(facts: object) -> str:
    return _bytes_digest(json.dumps(facts, sort_keys=True, default=str).encode())


def _file_digest(path: str | os.PathLike[str], notes: Path) -> str:
    def read() -> str:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    if not os.path.isfile(path):
        return "absent"  # The compiler will say what is wrong.
    status = os.stat(path)
    if status.st_size < ALWAYS_READ_BYTES or time.time() - status.st_ctime < SETTLED_SECONDS:
        return read()
    stamp = [status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    digest: str = _noted(notes / f"{_digest([os.path.realpath(path), stamp])}.digest", read)
    return digest


def _noted(note: Path, find: Callable[[], Any]) -> Any:
    with suppress(OSError, ValueError):
        return json.loads(note.read_bytes())
    fact = find()
    with suppress(Fail), atomic_file(note) as file:  # A read-only cache still serves.
        file.write(json.dumps(fact).encode())
    return fact


def _external_locations(path: str | os.PathLike[str]) -> list[str]:
    import onnx

    from .frontend.files import read_model
    from .frontend.mapped import OWN_FILE

    def locations(message: Any) -> Iterator[str]:
        if isinstance(message, onnx.TensorProto):
            yield from (str(e.value) for e in message.external_data if e.key == "location")
            return
        for field, value in message.ListFields():
            if field.message_type:
                for part in [value] if hasattr(value, "ListFields") else value:
                    yield from locations(part)

    try:
        return sorted(set(locations(read_model(path))) - {OWN_FILE})
    except OnnxKilnError:
        return []  # The compiler will say what is wrong.


@cache
def _compiler_digest() -> str:
    """The version alone would not tell apart two installs from Git."""
    sources = []
    for package in ("onnxkiln", "onnxkiln_passes"):
        spec = find_spec(package)
        for root in (spec and spec.submodule_search_locations) or ():
            for folder, inner, names in os.walk(root):
                inner[:] = [name for name in inner if name != "__pycache__"]
                for name in names:
                    status = os.stat(os.path.join(folder, name))
                    sources.append((name, status.st_size, int(status.st_mtime)))
    return _digest([__version__, sorted(sources)])

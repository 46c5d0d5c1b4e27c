"""Digests everything that decides an artifact: model, external data, options, CPU and compiler."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from xxhash import xxh3_128, xxh3_128_hexdigest

from onnxkiln_runtime.api.providers import hardware
from onnxkiln_runtime.errors import OnnxKilnError
from onnxkiln_runtime.format.artifact import Source
from onnxkiln_runtime.system import cpu, mapping

from .compiler_digest import compiler_digest
from .files import read_cached, write_cached


def cache_key(model: Source, options: Mapping[str, Any], notes: Path) -> str | None:
    """None if the result must not be cached. `notes` keeps facts that are slow to find again."""
    custom_ops = options.get("custom_ops", ())
    # What a Python function over IR will do cannot be digested, and a dump needs a compile.
    if options.get("dump_ir") or any(not op.results for op in custom_ops):
        return None
    if "inputs" in options:  # Nor are samples, which may be any object or folder.
        return None
    if isinstance(model, bytes):
        contents = [xxh3_128_hexdigest(model)]
    else:
        contents = [_file_digest(model)]
        locations = _noted_locations(model, notes / f"{contents[0]}.external")
        contents += [_file_digest(Path(model).parent / location) for location in locations]
    described = dict(options) | {
        "custom_ops": sorted((op.name, op.results) for op in custom_ops),
        "records": options.get("records") and _file_digest(options["records"]),
    }
    gpus = [] if options["target"] == "cpu" else [d.metadata for d in hardware(options["target"])]
    machine = [cpu.triple(), cpu.model_name(), sorted(cpu.features()), gpus]
    facts = [contents, described, machine, compiler_digest(), os.environ.get("ONNXKILN_CC", "")]
    return xxh3_128_hexdigest(json.dumps(facts, sort_keys=True, default=str).encode())


def _file_digest(path: str | os.PathLike[str]) -> str:
    """Always of the content: a write through a memory map may leave the time stamps as they are."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return "absent"  # The compiler will say what is wrong.
    digest = xxh3_128()
    for block in mapping.blocks(mapping.load(path)):
        digest.update(block.data)
    return digest.hexdigest()


def _noted_locations(model: str | os.PathLike[str], note: Path) -> list[str]:
    if (noted := read_cached(note)) is not None:
        return list(json.loads(noted))
    from onnxkiln import compile_lock

    with compile_lock.held():
        try:
            locations = _external_locations(model)
        except OnnxKilnError:
            return []  # The compiler will say what is wrong.
    write_cached(note, json.dumps(locations).encode())
    return locations


def _external_locations(path: str | os.PathLike[str]) -> list[str]:
    import onnx

    from onnxkiln.frontend.reading.files import read_model
    from onnxkiln.frontend.reading.mapped_weights import OWN_FILE

    def locations(message: Any) -> Iterator[str]:
        if isinstance(message, onnx.TensorProto):
            yield from (os.fsdecode(e.value) for e in message.external_data if e.key == "location")
            return
        for field, value in message.ListFields():
            if field.message_type:
                for part in [value] if hasattr(value, "ListFields") else value:
                    yield from locations(part)

    return sorted(set(locations(read_model(path))) - {OWN_FILE})

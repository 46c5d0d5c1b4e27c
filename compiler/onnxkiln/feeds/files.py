"""Tensors in files: .npz, .npy, ONNX's .pb, and test-data folders of those."""

import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxkiln_runtime.errors import InvalidArgument, NoSuchFile
from onnxkiln_runtime.format.element_types import numpy_type
from onnxkiln_runtime.format.manifest import Port
from onnxkiln_runtime.system.atomic_file import atomic_file


def read_feeds(sources: Sequence[str], ports: Sequence[Port]) -> dict[str, Any]:
    """One set of inputs, joined from `sources`.

    A source is an .npz file, a folder of input_N.pb files, NAME=FILE, or a bare .npy or .pb file,
    which feeds the first input that is still missing.
    """
    by_name = {port.name: port for port in ports}
    required = [port for port in ports if not port.default]
    feeds: dict[str, Any] = {}

    def add(source: object, name: str, value: Any) -> None:
        if name not in by_name:
            raise InvalidArgument(f"{source}: the model has no input {name!r}, only {[*by_name]}")
        if name in feeds:
            raise InvalidArgument(f"{source}: input {name!r} is given twice")
        # NumPy's files do not record the types of ml_dtypes, only the size of their elements.
        dtype = numpy_type(by_name[name].dtype)
        is_raw = isinstance(value, np.ndarray) and value.dtype == np.dtype(f"V{dtype.itemsize}")
        feeds[name] = value.view(dtype) if is_raw else value

    def first_missing(path: Path) -> str:
        for port in required:
            if port.name not in feeds:
                return port.name
        raise InvalidArgument(f"{path}: the model takes only {len(required)} inputs")

    def add_file(path: Path, name: str | None) -> None:
        port = by_name.get(name or first_missing(path))
        with _reading(path):
            stored_name, value = _read_pb(path, port) if path.suffix == ".pb" else _read_npy(path)
        add(path, name or (stored_name if stored_name in by_name else first_missing(path)), value)

    for source in sources:
        path = Path(source)
        if path.is_dir():
            for file in _test_data(path):
                add_file(file, None)
        elif "=" in source and not path.exists():
            name = max((n for n in by_name if source.startswith(f"{n}=")), key=len, default=None)
            name = name or source.partition("=")[0]
            add_file(Path(source[len(name) + 1 :]).expanduser(), name)
        elif path.suffix == ".npz":
            with _reading(path), open(path, "rb") as stream:
                arrays = dict(np.lib.npyio.NpzFile(stream))
            for name, array in arrays.items():
                unnamed = name not in by_name and re.fullmatch(r"arr_\d+", name)  # np.savez's.
                add(path, first_missing(path) if unnamed else name, array)
        else:
            add_file(path, None)
    return feeds


def read_samples(
    samples: Sequence[Mapping[str, Any] | str | os.PathLike[str]], ports: Sequence[Port]
) -> list[dict[str, Any]]:
    """Several sets of inputs. Sources are joined until their set is complete."""
    required = {port.name for port in ports if not (port.default or port.optional)}
    sets: list[dict[str, Any]] = []
    pending: list[str] = []
    for sample in samples:
        if isinstance(sample, Mapping):
            sets.append(dict(sample))
            continue
        pending.append(os.fspath(sample))
        if required <= (feeds := read_feeds(pending, ports)).keys():
            sets.append(feeds)
            pending = []
    if pending:
        missing = sorted(required - feeds.keys())
        raise InvalidArgument(f"{', '.join(pending)}: the inputs {missing} are missing")
    return sets


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NoSuchFile(f"Cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # NumPy, zipfile, zlib and protobuf each have their own.
        raise InvalidArgument(f"{path} does not hold tensors: {error}") from error


def _test_data(folder: Path) -> list[Path]:
    """The inputs in `folder`, or else in its first data set, in order."""
    for place in (folder, folder / "test_data_set_0"):
        numbered = [(re.fullmatch(r"input_(\d+)\.pb", f.name), f) for f in place.glob("*.pb")]
        if files := sorted((int(match[1]), file) for match, file in numbered if match):
            return [file for _, file in files]
    raise NoSuchFile(f"{folder} holds no input_N.pb file")


def _read_npy(path: Path) -> tuple[str, NDArray[Any]]:
    with open(path, "rb") as file:
        return "", np.lib.format.read_array(file)


def _read_pb(path: Path, port: Port | None) -> tuple[str, Any]:
    """The file does not say which message it holds, so the port decides."""
    import onnx
    from onnx import numpy_helper

    message: Any = onnx.TensorProto
    convert: Any = numpy_helper.to_array
    if port and port.optional:
        message, convert = onnx.OptionalProto, numpy_helper.to_optional
    elif port and port.kind == "sequence":
        message, convert = onnx.SequenceProto, numpy_helper.to_list
    elif port and port.kind == "map":
        message, convert = onnx.MapProto, numpy_helper.to_dict
    proto = message.FromString(path.read_bytes())
    return proto.name, convert(proto)


def flatten(values: Mapping[str, Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    """Named arrays. A list gives NAME.INDEX, and a list of maps gives a column NAME.KEY."""
    for name, value in values.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            yield from flatten({name: {key: [row[key] for row in value] for key in value[0]}})
        elif isinstance(value, dict):
            yield from ((f"{name}.{key}", np.asarray(item)) for key, item in value.items())
        elif isinstance(value, list):
            yield from flatten({name: dict(enumerate(value))})
        elif value is not None:
            yield name, value


def write_npz(path: Path, values: Mapping[str, Any]) -> None:
    # np.savez takes names as keywords, which rules out a tensor called "file".
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in flatten(values):
            storable = array.astype(str) if array.dtype == object else array
            if storable.dtype.isbuiltin == 2:  # From ml_dtypes.
                storable = storable.view(f"V{storable.itemsize}")
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, storable, allow_pickle=False)

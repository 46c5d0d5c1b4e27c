"""An artifact's library, its thread pools and its run contexts.

Each of these frees its native half when its last reference goes, and so never during a run.
The structures mirror those of the compiler's support code, and are part of the artifact format.
"""

from __future__ import annotations

import _ctypes
import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int, c_int64, c_void_p, py_object
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from ..errors import Fail, InvalidArtifact

FREE_SIZE = -1
_CALL, _METH_O = b"call", 0x8
_MFD_CLOEXEC = 0x1
# The places of NewFromDescr, SetBaseObject and EquivTypes in NumPy's table of C functions.
_NUMPY_FUNCTIONS = (94, 282, 182)

capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new_function = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object, py_object)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_numpy_api = ctypes.cast(
    capsule_pointer(_multiarray_umath._ARRAY_API, None), ctypes.POINTER(c_int64)
)
libc = ctypes.CDLL(None, use_errno=True)
_Function = ctypes.CFUNCTYPE(c_int64, c_int64, c_int64)


class ProcessLocal:
    """An object that holds addresses, which a copy would outlive or take to another process."""

    def __getstate__(self) -> NoReturn:
        raise TypeError(f"cannot pickle or copy {type(self).__name__!r} object")


class NativeTensor(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: Sequence[int]  # FREE_SIZE where any size will do.


class ContextHead(ctypes.Structure):
    _fields_ = tuple(
        (name, c_int64)
        for name in (
            *("weights", "pool", "branch_pool", "callback", "cancel", "offers"),
            *("keep_memory", "profile"),
            *("failure", "culprit", "first_detail", "second_detail", "events", "event_count"),
        )
    )


def view(
    address: int, dtype: np.dtype[Any], shape: Sequence[int], owner: object = None
) -> np.ndarray[Any, Any]:
    """An array over memory that `owner`, or someone else, keeps alive."""
    memory = {"version": 3, "data": (address or 1, False), "shape": tuple(shape)}
    holder = _Memory(memory | {"typestr": f"|V{dtype.itemsize}"}, owner)
    return np.asarray(holder).view(dtype)


class _Memory:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self.owner = interface, owner


def memory_file() -> int:
    """The descriptor of a new file that is on no disk."""
    # Pythons built against an old glibc, as conda's and uv's are, have no os.memfd_create.
    descriptor: int = libc.memfd_create(b"onnxkiln", _MFD_CLOEXEC)
    if descriptor < 0:
        raise Fail(f"Cannot make a file in memory: {os.strerror(ctypes.get_errno())}")
    return descriptor


def when_collected(owner: object, function: Callable[..., object], *arguments: object) -> None:
    # At exit a daemon thread may still be running, so all is left to the operating system.
    weakref.finalize(owner, function, *arguments).atexit = False


def _unique_path(descriptor: int) -> str:
    """A path to an open file that spells its inode's number in `/` and `./`.

    dlopen knows a loaded library by its path, and a descriptor's number soon serves again.
    """
    spelling = f"{os.fstat(descriptor).st_ino:b}".replace("0", "/").replace("1", "./")
    return f"/proc/self/fd/{spelling}{descriptor}"


class Library(ProcessLocal):
    """A private copy of an artifact's code."""

    def __init__(self, name: str, code: bytes) -> None:
        try:
            with open(memory_file(), "wb") as file:
                file.write(code)
                file.flush()
                self._handle = _ctypes.dlopen(_unique_path(file.fileno()), os.RTLD_NOW)
        except OSError as error:
            raise InvalidArtifact(f"Cannot load the code of {name}: {error}") from error
        when_collected(self, _ctypes.dlclose, self._handle)

    def address(self, name: str) -> int:
        address: int = _ctypes.dlsym(self._handle, f"onnxkiln_{name}")
        return address

    def call(self, name: str, first: int = 0, second: int = 0) -> int:
        result: int = _Function(self.address(name))(first, second)
        return result

    def open(self, owner: object, kind: str, *arguments: int) -> int:
        """A new native object that lives as long as `owner`, and keeps this library loaded."""
        address = self.call(f"{kind}_open", *arguments)
        if not address:
            raise MemoryError
        when_collected(owner, self.call, f"{kind}_close", address)
        return address


class Pool(ProcessLocal):
    """Worker threads, started on first use. A pool can serve any library."""

    def __init__(self, library: Library, threads: int, spin_ns: int) -> None:
        self.threads = threads
        self.address = library.open(self, "pool", threads, spin_ns)


class Signature(ProcessLocal):
    """A library's native inputs and outputs, in the form that its Python entry point reads."""

    def __init__(self, inputs: Sequence[NativeTensor], outputs: Sequence[NativeTensor]) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.arguments = sum(1 + len(tensor.shape) for tensor in (*inputs, *outputs))
        words = []
        for name, dtype, shape in (*inputs, *outputs):
            words += [id(name), id(dtype), dtype.itemsize, len(shape), *shape]
        self.words = np.array(words, np.int64)


class _Method(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("function", c_void_p), ("flags", c_int), ("doc", c_char_p))


class Context(ProcessLocal):
    """The state of one run at a time.

    `call(feed)` takes a dict by name or a list, of arrays in exactly the native form. It returns
    the list of native outputs, or the number of a failure, or 0 if the feed had another form.
    """

    def __init__(
        self, library: Library, signature: Signature, steps: Callable[[int], Any], *kept: object
    ) -> None:
        """`steps(address)` makes what serves this context's host steps. `kept` stays alive."""
        address = library.open(self, "context")
        self.head = ContextHead.from_address(address)
        self.steps = steps(address)
        arguments = np.empty(signature.arguments + len(signature.inputs), np.int64)
        start = address_of(arguments)
        binding = np.array(
            [
                *(address, start, start + 8 * signature.arguments, object.__basicsize__),
                *(id(library), id(np.ndarray)),
                *(_numpy_api[place] for place in _NUMPY_FUNCTIONS),
                *(len(signature.inputs), len(signature.outputs), address_of(signature.words)),
                *(id(self.steps), 0, 0, 0, 0),
            ],
            np.int64,
        )
        # A function reads its definition until its very end, so it holds that as its "module".
        # Bytes, unlike a structure, cannot be emptied by the cycle collector first.
        method = bytes(_Method(_CALL, library.address("python_call"), _METH_O))
        self._kept = (library, signature, arguments, binding, *kept)
        self.call: Callable[[Any], Any] = _new_function(method, address_of(binding), method)


def address_of(array: np.ndarray[Any, Any]) -> int:
    address: int = array.__array_interface__["data"][0]
    return address

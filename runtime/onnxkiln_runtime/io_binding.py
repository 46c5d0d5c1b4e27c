"""IOBinding: inputs and outputs that are named once and used for many runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .element_types import STRING, name_of, named, numpy_type
from .errors import InvalidArgument, RuntimeException
from .manifest import Manifest, Port
from .native import address_of, view
from .ports import Array, is_plain, type_string
from .values import OrtValue, require_cpu


class IOBinding:
    def __init__(self, session: Any) -> None:
        self._manifest: Manifest = session.manifest
        self._inputs: dict[str, Any] = {}
        self._bound: dict[str, OrtValue | None] = {}  # None: each run allocates the output.
        self._outputs: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[_find(self._manifest.inputs, name, "input").name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """The caller keeps the memory at `buffer_ptr` alive."""
        require_cpu(device_type)
        self.bind_cpu_input(name, _borrow(buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, each run allocates the output, whatever its size."""
        require_cpu(device_type)
        if buffer_ptr is None:
            self._bound[_find(self._manifest.outputs, name, "output").name] = None
        elif element_type is None or shape is None:
            raise InvalidArgument(f"The buffer for {name!r} needs an element_type and a shape")
        else:
            self.bind_ortvalue_output(name, OrtValue(_borrow(buffer_ptr, element_type, shape)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        port, array = _find(self._manifest.outputs, name, "output"), ortvalue.numpy()
        if not is_plain(port) or name_of(array.dtype) != port.dtype:
            raise InvalidArgument(
                f"Output {name!r} is a {type_string(port)}, "
                f"and cannot be written to a {ortvalue.data_type()}"
            )
        if not array.flags.writeable:
            raise InvalidArgument(f"The buffer for output {name!r} is read-only")
        self._bound[name] = self._outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """The bound outputs of the last run, in the order of their binding."""
        if missing := [name for name in self._bound if name not in self._outputs]:
            raise RuntimeException(f"Outputs {missing} have no value until the model has run")
        return [self._outputs[name] for name in self._bound]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [
            out.numpy().copy() if out.is_tensor() else out.value() for out in self.get_outputs()
        ]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._bound.clear()
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """Nothing is ever pending: bound values are in the CPU's memory, and runs block."""

    synchronize_outputs = synchronize_inputs

    def run(self, run: Callable[[dict[str, Any], dict[str, Array]], list[Any]]) -> None:
        """`run(feed, buffers)` gives every output, and writes those that fit into `buffers`."""
        feed = {k: v.value() if isinstance(v, OrtValue) else v for k, v in self._inputs.items()}
        arrays = [value for value in feed.values() if isinstance(value, np.ndarray)]
        buffers = {name: value.numpy() for name, value in self._bound.items() if value}
        # Kernels assume that they never write where they read, as when a state is bound to both.
        offered = {
            name: buffer
            for name, buffer in buffers.items()
            if buffer.flags.aligned and not any(np.may_share_memory(buffer, a) for a in arrays)
        }
        for port, result in zip(self._manifest.outputs, run(feed, offered)):
            if port.name in buffers:
                _fill(port.name, buffers[port.name], result)
            elif port.name in self._bound:
                self._outputs[port.name] = OrtValue(result, type_string(port))


def _fill(name: str, buffer: Array, result: Array) -> None:
    if result.shape != buffer.shape:
        raise InvalidArgument(
            f"Output {name!r} has shape {list(result.shape)}, "
            f"but its buffer has shape {list(buffer.shape)}"
        )
    if address_of(result) != address_of(buffer):
        buffer[...] = result


def _find(ports: Sequence[Port], name: str, role: str) -> Port:
    for port in ports:
        if port.name == name:
            return port
    raise InvalidArgument(f"Invalid {role} name {name!r}. The model has {[p.name for p in ports]}")


def _borrow(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    name = named(element_type)
    if name == STRING or min(shape, default=0) < 0 or (not address and all(shape)):
        raise InvalidArgument(f"Cannot bind {name}{list(shape)} at address {address}")
    return view(address, numpy_type(name), shape)

"""IOBinding: inputs and outputs that are named once and used for many runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import InvalidArgument, RuntimeException
from ..execution.ports import Array, is_plain, native_tensors, type_string
from ..format.abi import STAYS_ON_DEVICE
from ..format.element_types import STRING, name_of, named, numpy_type
from ..format.manifest import Manifest, Port
from ..system.addresses import ProcessLocal, address_of, view
from .values import OrtValue, is_on_device, moved


class _Plan(NamedTuple):
    """What runs need of the bindings, worked out once for each change."""

    feed: dict[str, Any]
    buffers: dict[str, Any]
    values: list[OrtValue]
    offered: set[str]
    offers: Array
    offers_address: int


class IOBinding(ProcessLocal):
    def __init__(self, session: Any) -> None:
        self.manifest: Manifest = session.manifest
        self._inputs: dict[str, Any] = {}
        # A device's type and number stand for an output that each run allocates there.
        self._bound: dict[str, OrtValue | tuple[str, int]] = {}
        self._outputs: dict[str, OrtValue] = {}
        self._plan: _Plan | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._inputs[_find(self.manifest.inputs, name, "input").name] = arr_on_cpu
        self._plan = None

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
        self.bind_cpu_input(name, _borrow(device_type, device_id, buffer_ptr, element_type, shape))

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
        if buffer_ptr is None:
            self._bound[_find(self.manifest.outputs, name, "output").name] = device_type, device_id
            self._plan = None
        elif element_type is None or shape is None:
            raise InvalidArgument(f"The buffer for {name!r} needs an element_type and a shape")
        else:
            buffer = _borrow(device_type, device_id, buffer_ptr, element_type, shape)
            self.bind_ortvalue_output(name, OrtValue(buffer))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        port, array = _find(self.manifest.outputs, name, "output"), ortvalue.tensor()
        if not is_plain(port) or name_of(array.dtype) != port.dtype:
            raise InvalidArgument(
                f"Output {name!r} is a {type_string(port)}, "
                f"and cannot be written to a {ortvalue.data_type()}"
            )
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            raise InvalidArgument(f"The buffer for output {name!r} is read-only")
        self._bound[name] = self._outputs[name] = ortvalue
        self._plan = None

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
        self._plan = None

    def clear_binding_outputs(self) -> None:
        self._bound.clear()
        self._outputs.clear()
        self._plan = None

    def synchronize_inputs(self) -> None:
        """Waits for the work of other streams on the GPUs that hold inputs."""
        for tensor in filter(is_on_device, self._feed().values()):
            tensor.synchronize()

    def synchronize_outputs(self) -> None:
        """Nothing is ever pending, because runs block."""

    def _feed(self) -> dict[str, Any]:
        return {k: v.value() if isinstance(v, OrtValue) else v for k, v in self._inputs.items()}

    def run(self, run: Callable[[dict[str, Any], int], list[Any]]) -> None:
        """`run(feed, offers)` gives every output, and writes those that fit into their offers."""
        plan = self._plan = self._plan or self._make_plan()
        for value in plan.values:
            value.value()  # Raises if it has been closed.
        for port, result in zip(self.manifest.outputs, run(plan.feed, plan.offers_address)):
            if (buffer := plan.buffers.get(port.name)) is not None:
                _fill(port.name, buffer, result, written=port.name in plan.offered)
            elif isinstance(place := self._bound.get(port.name), tuple):
                placed = moved(result, *place) if is_plain(port) else result
                self._outputs[port.name] = OrtValue(placed, type_string(port))

    def _make_plan(self) -> _Plan:
        feed, bound = self._feed(), self._bound
        arrays = [value for value in feed.values() if isinstance(value, np.ndarray)]
        buffers = {name: v.tensor() for name, v in bound.items() if isinstance(v, OrtValue)}
        # Kernels assume that they never write where they read, as when a state is bound to both.
        offered = {
            name: (address_of(buffer), buffer.nbytes)
            for name, buffer in buffers.items()
            if isinstance(buffer, np.ndarray) and buffer.flags.aligned
            if not any(np.may_share_memory(buffer, array) for array in arrays)
        }
        rows = offered | {
            name: (0, STAYS_ON_DEVICE)
            for name, v in bound.items()
            if (v.device_name() if isinstance(v, OrtValue) else v[0]) != "cpu"
        }
        outputs = (tensor for port in self.manifest.outputs for tensor in native_tensors(port))
        offers = np.array([rows.get(tensor.name, (0, 0)) for tensor in outputs], np.int64)
        values = [v for v in (*self._inputs.values(), *bound.values()) if isinstance(v, OrtValue)]
        return _Plan(feed, buffers, values, set(offered), offers, address_of(offers))


def _fill(name: str, buffer: Any, result: Any, *, written: bool) -> None:
    if result.shape != buffer.shape:
        raise InvalidArgument(
            f"Output {name!r} has shape {list(result.shape)}, "
            f"but its buffer has shape {list(buffer.shape)}"
        )
    if written:
        return
    if is_on_device(buffer):
        buffer.assign(result)
    else:
        buffer[...] = result


def _find(ports: Sequence[Port], name: str, role: str) -> Port:
    for port in ports:
        if port.name == name:
            return port
    raise InvalidArgument(f"Invalid {role} name {name!r}. The model has {[p.name for p in ports]}")


def _borrow(
    device_type: str, device_id: int, address: int, element_type: Any, shape: Sequence[int]
) -> Any:
    name = named(element_type)
    if name == STRING or min(shape, default=0) < 0 or (not address and all(shape)):
        raise InvalidArgument(f"Cannot bind {name}{list(shape)} at address {address}")
    if device_type == "cpu":
        return view(address, numpy_type(name), shape)
    from ..gpu.tensor import DeviceTensor

    return DeviceTensor.borrowed(device_type, device_id, address, numpy_type(name), shape)

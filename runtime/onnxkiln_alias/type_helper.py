"""Converts between the element types of sessions, NumPy, ONNX and PyTorch. Optimum uses it."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from onnxkiln_runtime import NodeArg, Session
from onnxkiln_runtime.errors import InvalidArgument
from onnxkiln_runtime.format.element_types import ONNX_NUMBERS, named, numpy_type, onnx_name

_NAMES = {f"tensor({onnx_name(name)})": name for name in ONNX_NUMBERS}


class TypeHelper:
    @staticmethod
    def get_input_type(ort_session: Session, name: str) -> str:
        return _type_among(ort_session.get_inputs(), name)

    @staticmethod
    def get_output_type(ort_session: Session, name: str) -> str:
        return _type_among(ort_session.get_outputs(), name)

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return _numpy_class(_name_of(ort_type))

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return ONNX_NUMBERS[_name_of(ort_type)]

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return _torch_type(_name_of(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        return _torch_type(named(numpy_type))

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> type:
        return _numpy_class(named(str(torch_type).removeprefix("torch.")))

    @staticmethod
    def get_io_numpy_type_map(ort_session: Session) -> dict[str, Any]:
        return _port_types(ort_session, TypeHelper.ort_type_to_numpy_type)

    @staticmethod
    def get_io_onnx_type_map(ort_session: Session) -> dict[str, Any]:
        return _port_types(ort_session, TypeHelper.ort_type_to_onnx_type)

    @staticmethod
    def get_io_torch_type_map(ort_session: Session) -> dict[str, Any]:
        return _port_types(ort_session, TypeHelper.ort_type_to_torch_type)


def _name_of(ort_type: str) -> str:
    if ort_type not in _NAMES:
        raise InvalidArgument(f"{ort_type} is not a type of tensor")
    return _NAMES[ort_type]


def _numpy_class(name: str) -> type:
    kind: type = bool if name == "bool" else numpy_type(name).type
    return kind


def _torch_type(name: str) -> Any:
    if (dtype := getattr(import_module("torch"), name, None)) is None:
        raise InvalidArgument(f"PyTorch has no type {name}")
    return dtype


def _type_among(ports: list[NodeArg], name: str) -> str:
    for port in ports:
        if port.name == name:
            return port.type
    raise InvalidArgument(f"{name!r} is not among {[port.name for port in ports]}")


def _port_types(session: Session, convert: Callable[[str], Any]) -> dict[str, Any]:
    return {port.name: convert(port.type) for port in session.get_inputs() + session.get_outputs()}

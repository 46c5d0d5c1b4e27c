"""Lets a fused or quantised operator use the standard operator that it is built on."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from onnx import defs

from onnxkiln_passes.ir.errors import IRError
from onnxkiln_passes.ir.graph import Value

from ..registry import Site, find_converter


def standard_results(
    node: Site, op_type: str, *inputs: Value | None, opset: int = 0, **attrs: Any
) -> tuple[Value, ...]:
    """An operator of the default domain, by default in its newest version."""
    opset = opset or defs.onnx_opset_version()
    converter = find_converter("", op_type, opset)
    if converter is None:
        raise IRError(f"it needs the operator {op_type}, which is not supported")
    return converter(inputs, attrs, replace(node, op_type=op_type, opset=opset))


def standard(node: Site, op_type: str, *inputs: Value | None, **attrs: Any) -> Value:
    return standard_results(node, op_type, *inputs, **attrs)[0]

"""What is known of each element of a small integer tensor, where some come from data."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from . import primitives as p
from . import scalars, sizes
from .dtypes import BOOL, I32, I64, Array
from .errors import IRError
from .float_sizes import truncated
from .graph import Value
from .op import TensorOp
from .sizes import Size
from .term import free_symbols

_FOLLOWED = (p.broadcast, p.concat, p.elementwise, p.gather, p.reshape, p.slice, p.transpose)
_MOST_ELEMENTS = 64
_DEEPEST = 12


class Element(NamedTuple):
    tensor: Value
    position: int


def elements_of(x: Value) -> list[Size | Element]:
    """Each element as a size, or else as the earliest element that it is a copy of."""
    unknowns: dict[Size, Element] = {}
    done: dict[Value, Value] = {}

    def as_constant(value: Value, depth: int) -> Value:
        """`value`, with a symbol standing in for each element that comes from data."""
        if value.data is None and value not in done:
            done[value] = computed(value, depth) or unknown(value)
        return done.get(value, value)

    def computed(value: Value, depth: int) -> Value | None:
        node = value.producer
        if not (node and node.op in _FOLLOWED and depth and _is_followed(value)):
            return None

        def integers(operand: Value) -> Array:
            if not _is_followed(operand):
                raise scalars.NotConstantError
            return np.asarray(as_constant(operand, depth - 1).data)

        assert isinstance(node.op, TensorOp)
        try:
            if (
                node.attrs.get("fn") == "cast"
                and node.operands[0].dtype.is_float
                and value.dtype is not BOOL
            ):
                return Value(value.type, data=truncated(node.operands[0], integers, _DEEPEST))
            operands = [Value(operand.type, data=integers(operand)) for operand in node.operands]
            return Value(value.type, data=node.op.compute(operands, node.attrs))
        except (scalars.NotConstantError, IRError):
            return None

    def unknown(value: Value) -> Value:
        symbols = np.empty(value.shape, object)  # type: ignore[type-var]
        for position in range(symbols.size):
            symbols.flat[position] = name = sizes.symbol(f"?{len(unknowns)}", signed=True)
            unknowns[name] = Element(value, position)
        return Value(value.type, data=symbols)

    data = as_constant(x, _DEEPEST).data
    assert data is not None
    stand_ins = free_symbols(tuple(unknowns))
    found: list[Size | Element] = []
    for position, size in enumerate(scalars.as_sizes(data).flat):
        if size in unknowns and unknowns[size].tensor.dtype is x.dtype:
            found.append(unknowns[size])
        else:
            found.append(Element(x, position) if free_symbols(size) & stand_ins else size)
    return found


def _is_followed(x: Value) -> bool:
    small = isinstance(x.count, int) and 0 < x.count <= _MOST_ELEMENTS
    return small and x.dtype in (BOOL, I32, I64)

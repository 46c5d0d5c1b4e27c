"""Finds embedding tables that are a product's weights transposed, so that both are stored once.

Such a table becomes a view of those weights, and its kernels list its position as `tied`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ..analysis.constants import before_widening, is_table
from ..ir import primitives as p
from ..ir.control import FUSED
from ..ir.dtypes import Array
from ..ir.graph import Function, Node, Type, Value

_SLAB = 1 << 18  # Elements compared at a time, after a first row.


def tie_tables(function: Function) -> None:
    kernels = [node for block in function.body.blocks() for node in block.nodes if node.op is FUSED]
    matrices: dict[Type, dict[Value, None]] = defaultdict(dict)
    for matrix in (x for kernel in kernels for x in _weights(kernel)):
        matrices[Type(matrix.dtype, matrix.shape[::-1])][matrix] = None
    views: dict[Value, Value | None] = {}
    for kernel in kernels:
        for position, table in _tables(kernel):
            if table not in views:
                views[table] = _as_view(table, list(matrices[table.type]))
            if view := views[table]:
                kernel.use(p.put(kernel.operands, position, view))
                kernel.attrs = {**kernel.attrs, "tied": (*kernel.attrs.get("tied", ()), position)}


def _constants(kernel: Node) -> dict[Value, Value]:
    """By the parameter that each is passed as."""
    pairs = zip(kernel.regions[0].params, kernel.operands)
    return {param: x for param, x in pairs if x.data is not None}


def _weights(kernel: Node) -> Iterator[Value]:
    for node in kernel.regions[0].nodes:
        if node.op is p.matmul and (x := _constants(kernel).get(before_widening(node.operands[1]))):
            yield x


def _tables(kernel: Node) -> list[tuple[int, Value]]:
    constants, params = _constants(kernel), kernel.regions[0].params
    return [(params.index(k), x) for k, x in constants.items() if is_table(k, constants)]


def _as_view(table: Value, matrices: list[Value]) -> Value | None:
    assert table.data is not None
    views = (x.data.T for x in matrices if x.data is not None)
    same = next((view for view in views if _has_same_bits(table.data, view)), None)
    return None if same is None else Value(table.type, data=same)


def _has_same_bits(a: Array, b: Array) -> bool:
    if (a.ctypes.data, a.strides) == (b.ctypes.data, b.strides):
        return True
    a, b = (x.view(f"u{x.itemsize}") for x in (a, b))
    step = max(1, _SLAB // a.shape[1])
    slabs = [slice(1), *(slice(start, start + step) for start in range(0, len(a), step))]
    return all(np.array_equal(a[rows], b[rows]) for rows in slabs)

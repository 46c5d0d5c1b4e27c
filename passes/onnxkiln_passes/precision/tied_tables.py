"""Finds embedding tables that are also the weights of a product, so that both are stored once.

Such a table becomes a view of those weights. The attribute `tied` of its kernels lists its position
and, if it is quantised, its bits and the product's `left_block`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..analysis.constants import SMALL_BYTES, WEIGHTED, before_widening, is_table
from ..ir import primitives as p
from ..ir.control import FUSED
from ..ir.dtypes import U8, Array
from ..ir.graph import Function, Node, Type, Value
from ..ir.quantization import Fields
from ..ir.regions import downstream

_SLAB = 1 << 18  # Elements compared at a time, after a first row.


class _Weights(NamedTuple):
    rows: Array  # One for each column of the product.
    how: tuple[int, ...] = ()


def tie_tables(function: Function) -> None:
    kernels = [node for block in function.body.blocks() for node in block.nodes if node.op is FUSED]
    tables = [(kernel, *found) for kernel in kernels for found in _tables(kernel)]
    matrices: dict[Type, list[_Weights]] = defaultdict(list)
    for x, weights in (each for kernel in kernels if tables for each in _weights(kernel)):
        matrices[Type(x.dtype, weights.rows.shape)].append(weights)
    views: dict[Value, tuple[Value, tuple[int, ...]] | None] = {}
    for kernel, position, table in tables:
        if table not in views:
            views[table] = _as_view(table, matrices[Type(table.dtype, table.shape[:2])])
        if found := views[table]:
            view, how = found
            kernel.use(p.put(kernel.operands, position, view))
            kernel.attrs = {
                **kernel.attrs,
                "tied": (*kernel.attrs.get("tied", ()), (position, *how)),
            }


def _constants(kernel: Node) -> dict[Value, Value]:
    """By the parameter that each is passed as."""
    pairs = zip(kernel.regions[0].params, kernel.operands)
    return {param: x for param, x in pairs if x.data is not None}


def _weights(kernel: Node) -> Iterator[tuple[Value, _Weights]]:
    for node in (node for node in kernel.regions[0].nodes if node.op is p.matmul):
        fields, block = Fields.under(node.operands[1]), node.attrs.get("left_block", 0)
        x = _constants(kernel).get(fields.packed if fields else before_widening(node.operands[1]))
        if x and x.data is not None:
            yield x, _Weights(x.data, (fields.bits, block)) if fields else _Weights(x.data.T)


def _tables(kernel: Node) -> list[tuple[int, Value]]:
    (region,), constants = kernel.regions, _constants(kernel)
    ops = {node.op for node in region.nodes}

    def is_quantised(x: Value) -> bool:
        data = constants[x].data
        if data is None or x.dtype is not U8 or data.nbytes <= SMALL_BYTES or x.rank < 2:
            return False
        in_words = data.shape[1] % 4 == 0 and set(data.shape[2:]) <= {1}
        decoded = {x, *(node.result for node in downstream(region, x))}
        return in_words and not any(
            node.op in WEIGHTED and node.operands[1] in decoded for node in region.nodes
        )

    found = (
        x for x in constants if p.gather in ops and (is_table(x, constants) or is_quantised(x))
    )
    return [(region.params.index(x), constants[x]) for x in found]


def _as_view(table: Value, matrices: list[_Weights]) -> tuple[Value, tuple[int, ...]] | None:
    data = table.data
    assert data is not None
    for rows, how in matrices:
        if _has_same_bits(data.reshape(rows.shape), rows):
            return Value(table.type, data=rows.reshape(data.shape)), how
    return None


def _has_same_bits(a: Array, b: Array) -> bool:
    if (a.ctypes.data, a.strides) == (b.ctypes.data, b.strides):
        return True
    a, b = (x.view(f"u{x.itemsize}") for x in (a, b))
    step = max(1, _SLAB // a.shape[1])
    slabs = [slice(1), *(slice(start, start + step) for start in range(0, len(a), step))]
    return all(np.array_equal(a[rows], b[rows]) for rows in slabs)

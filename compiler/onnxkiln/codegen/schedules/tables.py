"""Embedding tables that are stored in fewer bits, or only as the weights of a product."""

from __future__ import annotations

from onnxkiln_passes.ir.dtypes import F32
from onnxkiln_passes.ir.evaluate import static
from onnxkiln_passes.ir.expr import Formula
from onnxkiln_passes.ir.graph import Node, Value

from ..encodings import Halves
from ..plan import Plan
from .matmul.panels.stored import store
from .matmul.tile import Tile


def pack_tables(plan: Plan) -> None:
    """Afterwards the kernel's formulas decode them, whichever schedule claims it."""
    kernel = plan.kernel

    def gains(table: Value) -> bool:
        return table in kernel.tied or kernel.encodings[table] not in (None, Halves(table.dtype))

    if packed := {x: _packed(plan, x) for x in kernel.tables if gains(x)}:
        plan.kernel = kernel.reading(packed)
        users = (user for table in packed for user in table.users)
        plan.replaced.update((user, 0) for user in users if isinstance(user, Node))


def _packed(plan: Plan, table: Value) -> Formula:
    """A row is a column of a panel. Only a tied table has panels of more than one."""
    rows, length = static(table.shape)
    width = 1
    if table in plan.kernel.tied:
        width = Tile.choose(Plan(plan.kernel, plan.target), F32, rows, length).width
    stored = store(plan, table, (1, 1, length, 1, rows), width, is_table=True)
    return Formula(
        table.dtype,
        table.shape,
        lambda i: stored.weight(i[0] // width, i[1], i[0] % width).astype(table.dtype),
    )

"""Claims matrix products and direct convolutions."""

from __future__ import annotations

from onnxkiln_passes.ir import primitives, sizes
from onnxkiln_passes.ir.expr import Formula
from onnxkiln_passes.ir.term import substitute

from ...emit.typical_sizes import guess
from ...plan import Plan
from ...product import sole_anchor
from ..loops import fill
from .blocks import Blocks
from .few_rows import add_unpacked, suits_unpacked
from .rounded import product_in_form


def matmul(plan: Plan) -> bool:
    if not (node := sole_anchor(plan.kernel, primitives.matmul)) or node.result.dtype.itemsize < 4:
        return False
    # A dot product for each result beats padding a few columns, or packing for a single row.
    (*_, rows, columns), b = node.result.shape, node.operands[1]
    rows = rows if b.rank > 2 else sizes.product(node.result.shape[:-1])
    few_rows = 0 if plan.kernel.is_constant(b) else sizes.less(rows, 3)
    unpacked = suits_unpacked(plan, node)
    if guess(columns) < 3 or (few_rows == 1 and unpacked == 0):
        return False
    symbol = sizes.as_symbol(columns)
    one_column = sizes.equal(columns, 1) if symbol and b.rank == 2 else 0
    whole = plan.kernel.formulas[plan.kernel.result]
    if symbol and one_column != 0:
        with plan.only_if(one_column):
            column = Formula(
                whole.dtype,
                substitute(whole.shape, {symbol: 1}),
                lambda i: substitute(whole.element(i), {symbol: 1}),
            )
            fill(plan, plan.kernel.output, column)
    if unpacked != 0:
        with plan.only_if(unpacked):
            add_unpacked(plan, node)
    otherwise = (1 - one_column) * (1 - unpacked)
    dot_products, tiled = otherwise * few_rows, otherwise * (1 - few_rows)
    if dot_products != 0:
        with plan.only_if(dot_products):
            fill(plan, plan.kernel.output, whole)
    if tiled != 0:
        with plan.only_if(tiled):
            Blocks(plan, product_in_form(plan, node), plan.kernel.result).store(plan.kernel.output)
    return True


def conv(plan: Plan) -> bool:
    if not (node := sole_anchor(plan.kernel, primitives.conv)) or node.result.dtype.itemsize < 4:
        return False
    *_, channels, filters = map(guess, node.operands[1].shape)
    columns = filters // node.attrs["groups"]
    nearly_depthwise = columns < 4 and channels == 1 and filters > columns
    long_dot_products = columns < 3 and channels >= 8
    if nearly_depthwise or long_dot_products:
        return False
    Blocks(plan, product_in_form(plan, node), plan.kernel.result).store(plan.kernel.output)
    return True

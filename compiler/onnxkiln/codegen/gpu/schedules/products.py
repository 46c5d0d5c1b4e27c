"""Matrix products, and convolutions as products whose rows are windows of the input."""

from __future__ import annotations

from onnxkiln_passes.ir import primitives, sizes
from onnxkiln_passes.ir.dtypes import F32
from onnxkiln_passes.ir.op import Op

from ...emit.typical_sizes import guess
from ...product import product_of, sole_anchor
from ..plan import GpuPlan
from .rows import rows
from .tensor_cores import tensor_core_grid
from .tiles import flops, tiled_grid

_FEW = 4  # With so few rows or columns, most of a tile would be padding.


def matmul(plan: GpuPlan) -> bool:
    return _multiply(plan, primitives.matmul)


def conv(plan: GpuPlan) -> bool:
    return _multiply(plan, primitives.conv)


def _multiply(plan: GpuPlan, op: Op) -> bool:
    if not (node := sole_anchor(plan.kernel, op)):
        return False
    product = product_of(node, plan.operands(node))
    tiled = sizes.less(_FEW, sizes.product(product.rows)) if guess(product.columns) >= _FEW else 0
    if tiled != 1:
        rows(plan, 1 - tiled, flops(product))
    if tiled == 0:
        return True
    if not plan.tensor_cores or node.result.dtype is not F32:
        plan.grids.append(tiled_grid(plan, product, tiled, tf32=None))
    elif half := node.attrs.get("factors"):
        plan.grids.append(tensor_core_grid(plan, product, tiled, half))
    else:
        plan.grids.append(tiled_grid(plan, product, tiled, tf32=False))
        plan.grids.append(tensor_core_grid(plan, product, tiled, F32))
    return True

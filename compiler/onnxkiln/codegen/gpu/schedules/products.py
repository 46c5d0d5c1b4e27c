"""Matrix products, and convolutions as products whose rows are windows of the input."""

from __future__ import annotations

from onnxkiln_passes.ir import primitives, sizes
from onnxkiln_passes.ir.dtypes import F16, F32
from onnxkiln_passes.ir.op import Op

from ...emit.typical_sizes import guess
from ...forms import Form
from ...product import product_of, sole_anchor
from ..plan import GpuPlan
from .halves import HalfWeights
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
    half = node.attrs.get("factors")
    can_round = plan.tensor_cores and node.result.dtype is F32
    form = plan.kernel.form if can_round and not half else Form.FLOAT32
    weights = None
    if form is Form.FLOAT16 and plan.kernel.is_constant(node.operands[1]):
        weights, plan.form = HalfWeights.pack(plan, node.operands[1]), form
        plan.read_weights_as(node, weights.restored)
    product = product_of(node, plan.operands(node))
    tiled = sizes.less(_FEW, sizes.product(product.rows)) if guess(product.columns) >= _FEW else 0
    if tiled != 1:
        rows(plan, 1 - tiled, flops(product))
    if tiled == 0:
        return True
    if not can_round:
        plan.grids.append(tiled_grid(plan, product, tiled, tf32=None))
    elif half:
        plan.grids.append(tensor_core_grid(plan, product, tiled, half))
    elif weights:
        scaled = product_of(node, [plan.operands(node)[0], weights.scaled])
        plan.grids.append(tensor_core_grid(plan, scaled, tiled, F16, weights.scales))
    elif form is Form.TF32:
        plan.form = form
        plan.grids.append(tensor_core_grid(plan, product, tiled, F32))
    else:
        plan.grids.append(tiled_grid(plan, product, tiled, tf32=False))
        plan.grids.append(tensor_core_grid(plan, product, tiled, F32))
    return True

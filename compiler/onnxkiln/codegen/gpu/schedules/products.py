"""Matrix products, and convolutions as products whose rows are windows of the input."""

from __future__ import annotations

from onnxkiln_passes.ir import primitives, sizes
from onnxkiln_passes.ir.dtypes import F32
from onnxkiln_passes.ir.expr import Expr, const
from onnxkiln_passes.ir.sizes import Shape, Size

from ...emit.typical_sizes import guess
from ...schedules.matmul.products import sole_anchor
from ..plan import GpuPlan
from .rows import rows
from .tensor_cores import tensor_core_grid
from .tiles import Product, tiled_grid

_FEW = 4  # With so few rows or columns, most of a tile would be padding.


def matmul(plan: GpuPlan) -> bool:
    if not (node := sole_anchor(plan, primitives.matmul)):
        return False
    (a, b), (*outer, columns) = plan.operands(node), node.result.shape
    # Leading axes along which the right operand repeats are just more rows.
    leading = (1,) * (len(outer) + 1 - b.rank) + b.shape[:-2]
    split = max((axis + 1 for axis, size in enumerate(leading) if size != 1), default=0)
    batch, lines = tuple(outer[:split]), outer[split:]
    product = Product(
        batch,
        sizes.product(lines),
        a.shape[-1],
        columns,
        left=lambda n, row, k: a[(*n, *sizes.unravel(row, lines), k)],
        right=lambda n, column, k: b[(*n, *[0] * (len(lines) - 1), k, column)],
        index=lambda n, row, column: (*n, *sizes.unravel(row, lines), column),
    )
    return _multiply(plan, product)


def conv(plan: GpuPlan) -> bool:
    if not (node := sole_anchor(plan, primitives.conv)):
        return False
    (x, w), groups = plan.operands(node), node.attrs["groups"]
    padded = primitives.padded(x, const(0, x.dtype), ((0, 0), *node.attrs["pads"], (0, 0)))
    places, taps, columns = node.result.shape[:-1], w.shape[:-1], w.shape[-1] // groups

    def left(group: Shape, row: Size, k: Size) -> Expr:
        (image, *place), (*tap, channel) = sizes.unravel(row, places), sizes.unravel(k, taps)
        window = zip(place, node.attrs["strides"], tap, node.attrs["dilations"])
        inputs = (i * stride + j * dilation for i, stride, j, dilation in window)
        return padded[(image, *inputs, group[0] * taps[-1] + channel)]

    product = Product(
        (groups,),
        sizes.product(places),
        sizes.product(taps),
        columns,
        left,
        right=lambda group, column, k: w[(*sizes.unravel(k, taps), group[0] * columns + column)],
        index=lambda group, row, column: (*sizes.unravel(row, places), group[0] * columns + column),
    )
    return _multiply(plan, product)


def _multiply(plan: GpuPlan, product: Product) -> bool:
    tiled = sizes.less(_FEW, product.rows) if guess(product.columns) >= _FEW else 0
    if tiled != 1:
        rows(plan, 1 - tiled, product.flops)
    if tiled == 0:
        return True
    if not plan.tensor_cores or plan.kernel.anchors[0].result.dtype is not F32:
        plan.grids.append(tiled_grid(plan, product, tiled, tf32=None))
    elif half := plan.kernel.anchors[0].attrs.get("factors"):
        plan.grids.append(tensor_core_grid(plan, product, tiled, half))
    else:
        plan.grids.append(tiled_grid(plan, product, tiled, tf32=False))
        plan.grids.append(tensor_core_grid(plan, product, tiled, F32))
    return True

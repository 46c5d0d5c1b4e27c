"""The ai.onnx.ml domain: what scikit-learn, XGBoost and LightGBM export."""

from onnxkiln_passes.ir import ops
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value

DOMAIN = "ai.onnx.ml"


def as_rows(x: Value) -> Value:
    """[rows, features]. A vector is one row."""
    require(x.rank in (1, 2), f"the input must have 1 or 2 axes, not {x.rank}")
    return x if x.rank == 2 else ops.unsqueeze(x, [0])

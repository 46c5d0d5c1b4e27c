"""The com.microsoft domain: what ONNX Runtime's optimiser and quantiser write."""

from onnxkiln_passes.ir.graph import Value

DOMAIN = "com.microsoft"


def plus(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + bias

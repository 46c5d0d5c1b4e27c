"""Short ways to write a case."""

import numpy as np
import onnx

from ..model_runs import parse


def build(opset, graph, **weights):
    return parse(graph, opset, **weights)


def normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def f32(values: object) -> np.ndarray:
    return np.asarray(values, dtype=np.float32)


def i64(*values: int) -> np.ndarray:
    return np.array(values, dtype=np.int64)


def softmax(x: np.ndarray) -> np.ndarray:
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(e / e.sum(axis=-1, keepdims=True))


def using(domain: str, model: onnx.ModelProto, version: int = 1) -> onnx.ModelProto:
    """Import one more operator set."""
    model.opset_import.append(onnx.helper.make_opsetid(domain, version))
    return model

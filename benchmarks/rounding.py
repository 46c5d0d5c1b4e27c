"""Shows, layer by layer, that a quantised model differs from ONNX Runtime's run by rounding alone.

One value that rounds the other way changes everything after it, so whole outputs prove little.
Here every quantised tensor is cut: both engines compute it, and go on from ONNX Runtime's values.

    python -m benchmarks.rounding MODEL.onnx INPUTS.npz
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper

import onnxkiln

Array = np.ndarray[Any, Any]
Feeds = Mapping[str, Array]
Engine = Callable[[onnx.ModelProto], Callable[[Feeds], Sequence[Array]]]


class Layer(NamedTuple):
    name: str
    is_integer: bool
    largest: float  # In steps, or for floats as a share of the largest value.
    differing: int
    size: int
    from_tie: float | None  # In steps, the furthest that a differing value was before rounding.

    @property
    def is_rounding(self) -> bool:
        if not self.is_integer:
            return self.largest <= 1e-4
        if self.from_tie is None:  # A QLinear operator does not show its floats. Few are near ties.
            return self.largest <= 1 and self.differing <= 1 + self.size // 100
        return self.largest <= 1 and self.from_tie <= 1e-3


def _compiled(model: onnx.ModelProto) -> Callable[[Feeds], Sequence[Array]]:
    session = onnxkiln.InferenceSession(model.SerializeToString())
    return lambda feeds: session.run(None, feeds)


def _reference(model: onnx.ModelProto, feeds: Feeds) -> Sequence[Array]:
    """Each operator as it is written, with no fusion."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")
    outputs: Sequence[Array]
    outputs = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    return outputs


def _rounds(node: onnx.NodeProto) -> bool:
    return node.op_type.startswith(("QuantizeLinear", "DynamicQuantizeLinear", "QLinear", "QGemm"))


def compare_layers(
    original: onnx.ModelProto, feeds: Feeds, engine: Engine = _compiled
) -> list[Layer]:
    model = onnx.ModelProto()
    model.CopyFrom(original)
    graph = model.graph
    cuts = [name for node in graph.node if _rounds(node) for name in node.output]
    names = list(dict.fromkeys([*cuts, *(info.name for info in graph.output)]))
    quotients = {
        node.output[0]: (node.input[0], [*node.input, *node.output[1:]][1])
        for node in graph.node
        if node.op_type.endswith("QuantizeLinear")
    }
    wanted = list(dict.fromkeys([*names, *(name for pair in quotients.values() for name in pair)]))
    del graph.output[:]
    graph.output.extend(map(helper.make_empty_tensor_value_info, wanted))
    expected = dict(zip(wanted, _reference(model, feeds)))
    del graph.output[len(names) :]
    steps = {
        name: expected[x] / expected[scale]
        for name, (x, scale) in quotients.items()
        if expected[scale].size == 1
    }

    renamed = {name: f"{name}/reference" for name in cuts}
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    for name, new in renamed.items():
        dtype = helper.np_dtype_to_tensor_dtype(expected[name].dtype)
        graph.input.append(helper.make_tensor_value_info(new, dtype, expected[name].shape))
    actual = engine(model)({**feeds, **{new: expected[name] for name, new in renamed.items()}})
    return [
        _compare(name, ours, expected[name], steps.get(name)) for name, ours in zip(names, actual)
    ]


def _compare(name: str, ours: Array, theirs: Array, steps: Array | None) -> Layer:
    is_integer, gaps = theirs.dtype.kind in "iu", np.abs(ours.astype(np.float64) - theirs)
    unit = 1 if is_integer else np.abs(theirs).max(initial=0) or 1
    largest = float(gaps.max(initial=0) / unit)
    from_tie = None if steps is None else float(np.abs(steps % 1 - 0.5)[gaps > 0].max(initial=0))
    return Layer(name, is_integer, largest, int(np.count_nonzero(gaps)), theirs.size, from_tie)


def main(model: str, inputs: str) -> int:
    layers = compare_layers(onnx.load(model), dict(np.load(inputs)))
    for layer in layers:
        verdict = "" if layer.is_rounding else "MORE THAN ROUNDING"
        print(f"{layer.largest:9.2g} {layer.differing:8} of {layer.size:<8} {layer.name} {verdict}")
    integers = [layer for layer in layers if layer.is_integer]
    print(
        f"{len(integers)} integer tensors: {sum(layer.differing for layer in integers)} of "
        f"{sum(layer.size for layer in integers)} values differ, by at most "
        f"{max((layer.largest for layer in integers), default=0):g}, and lay within "
        f"{max(layer.from_tie or 0 for layer in layers):.1e} steps of a tie. "
        "Floats differ by at most "
        f"{max((layer.largest for layer in layers if not layer.is_integer), default=0):.1e}."
    )
    return int(not all(layer.is_rounding for layer in layers))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

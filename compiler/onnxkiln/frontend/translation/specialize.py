"""A converter takes tensors of known ranks and lists of known lengths. This makes them so."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from inspect import signature
from typing import Any, TypeAlias

from onnxkiln_passes.ir import ops
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.primitives import put
from onnxkiln_runtime.errors import Unsupported

from ..control import flow
from ..control.flow import Results
from ..reading.graphs import SourceNode
from ..values.containers import Item
from ..values.unranked import MOST_AXES, Unranked

Inputs: TypeAlias = Sequence[Item | None]

_MOST_COMBINATIONS = 256
_ASSOCIATIVE = ("Concat", "Max", "Min", "Sum")


@cache
def annotations_of(function: Callable[..., Any]) -> tuple[str, ...]:
    """Those of a converter's inputs. The last one also stands for any further inputs."""
    parameters = signature(function).parameters.values()
    inputs = [p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    return tuple(str(p.annotation).removesuffix(" | None") for p in inputs) or ("Value",)


def specialized(
    node: SourceNode, annotations: Sequence[str], inputs: Inputs, build: Callable[[Inputs], Results]
) -> Results:
    """`build(inputs)`, in an arm for each rank and length that the inputs may have."""

    def again(position: int, x: Value) -> Results:
        return specialized(node, annotations, put(inputs, position, x), build)

    def wanted(position: int) -> str:
        return annotations[min(position, len(annotations) - 1)]

    unranked = {
        k: x
        for k, x in enumerate(inputs)
        if isinstance(x, Unranked) and wanted(k) not in ("Item", "Tensor")
    }
    if len(unranked) > 2 and node.op_type in _ASSOCIATIVE and not node.domain:
        results = inputs[:1]
        for x in inputs[1:]:  # In pairs, the combinations of ranks do not multiply.
            results = flow.choose(specialized(node, annotations, [*results, x], build))
        return results  # type: ignore[return-value]
    if math.prod(len(x.outlines) for x in set(unranked.values())) > _MOST_COMBINATIONS:
        raise Unsupported(f"its inputs have over {_MOST_COMBINATIONS} combinations of ranks")
    for k, tensor in unranked.items():
        return flow.by_rank(tensor, partial(again, k))
    for k, x in enumerate(inputs):
        if wanted(k) == "Static" and isinstance(x, Value) and not isinstance(x.count, int):
            return _by_length(x, _longest_list(node, inputs), partial(again, k))
    return build(inputs)


def _by_length(x: Value, longest: int, build: Callable[[Value], Results]) -> Results:
    what = "the length of a list"
    return flow.by_size(x.count, range(longest + 1), what, lambda n: build(ops.reshape(x, [n])))


def _longest_list(node: SourceNode, inputs: Inputs) -> int:
    """A list has an entry for each axis or each output. Pads have two for each axis."""
    rank = max(x.rank for x in inputs if isinstance(x, Value))
    return max(MOST_AXES, len(node.outputs), 2 * rank if node.op_type == "Pad" else rank)

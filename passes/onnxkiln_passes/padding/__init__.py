"""Computes only the real tokens of a padded batch, where the others can change no output.

`stream` finds the nodes that keep tokens apart, and `bounds` proves how strong a mask must be.
`needed` writes the code that reads the masks in each run, and `packing` rebuilds the nodes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from ..analysis.regroup import exact_quotient
from ..ir import composites as c
from ..ir import control
from ..ir.graph import Block, Function, Node, Value
from ..ir.sizes import Size
from ..ir.uses import uses
from ..simplify.dead_code import remove_dead_values
from .bounds import LARGEST, Bounds, Range, Weights
from .needed import LOWEST_REAL, Proof
from .packing import pack_stream
from .stream import Inputs, Stream, Unprovable, mask_inputs

_NO_WEIGHT = 110.0  # This far below the highest score, a float32 weight is zero.
_ROUNDING = 1.01
_WEAKEST_MASK = -1000.0
_INPUT_LIMITS = (2.0**14, 2.0**8, 2.0**6, 2.0**5, 2.0**4)


NO_MASK = "no attention is masked by an input"


def pack_tokens(function: Function, *, zero_outputs: bool = False) -> None:
    """With `zero_outputs`, the padded positions of outputs count as unread, and become zeros."""
    reasons: list[str | None] = []
    weights = Weights()
    for block, outputs in list(_blocks(function.body, set(function.body.results))):
        tried: set[Node] = set()
        while stream := _next_stream(function, block, tried):
            try:
                zeroable = [x for k, x in enumerate(block.results) if zero_outputs and k in outputs]
                stream.find_ends(zeroable)
                proof = _prove(function, stream, weights)
            except Unprovable as error:
                reasons.append(str(error))
                continue
            stream.extend_upstream()
            pack_stream(function, stream, proof)
            remove_dead_values(function)
            reasons.append(None)
    function.padding_computed = None if None in reasons else next(iter(reasons), NO_MASK)


def _blocks(block: Block, outputs: set[Value]) -> Iterator[tuple[Block, set[int]]]:
    """Each block, and which of its results are only outputs of the model."""
    yield block, {k for k, x in enumerate(block.results) if x in outputs}
    for node in block.nodes:
        for region in node.regions:
            results = zip(region.results, node.results) if node.op is control.IF else ()
            pairs = [(x, y in outputs and list(y.users) == [block]) for x, y in results]
            yield from _blocks(region, {x for x, _ in pairs} - {x for x, ok in pairs if not ok})


def _inputs_of_values(function: Function) -> Inputs:
    inputs = {x: frozenset([x]) for x in function.body.params}

    def visit(block: Block) -> None:
        for node in block.nodes:
            for region in node.regions:
                visit(region)
            found = frozenset().union(*(inputs.get(x, ()) for x in uses(node)))
            inputs.update(dict.fromkeys(node.results, found))

    visit(function.body)
    return inputs


def _next_stream(function: Function, block: Block, tried: set[Node]) -> Stream | None:
    """That of the first masked self-attention which has not been `tried`."""
    candidates = [node for node in block.nodes if node.op is c.attention and node not in tried]
    inputs = _inputs_of_values(function) if candidates else {}
    for node in candidates:
        tried.add(node)
        if (texts := _batch_size(node, inputs, function)) is not None:
            stream = Stream(block, node, texts, inputs)
            if node in stream.attentions:
                tried.update(stream.attentions)
                return stream
    return None


def _batch_size(attention: Node, inputs: Inputs, function: Function) -> Size | None:
    """An input's first size that divides the count of matrices. Any such size is safe."""
    q, k = attention.operands[:2]
    if not mask_inputs(attention, inputs) or q.shape[-2] != k.shape[-2]:
        return None
    masks = mask_inputs(attention, inputs)
    ordered = sorted(function.body.params, key=lambda x: x not in masks)
    for size in (x.shape[0] for x in ordered if x.rank):
        if size == 1 or (size != 0 and any(exact_quotient(n, size) for n in k.shape[:-2])):
            return size
    return None


def _prove(function: Function, stream: Stream, weights: Weights) -> Proof:
    inputs = set(function.body.params)

    biases = {node: stream.split_bias(node) for node in stream.attentions}

    def lowest_offset(given: Range) -> float:
        bounds = Bounds(weights, inputs, given)
        return max(
            min(sum(bounds.range(x).low for x in terms), bounds.range(node.operands[5]).low)
            for node, (terms, _) in biases.items()
        )

    # For a mask of zeros and ones, or else for one that comes ready to be added.
    strength = lowest_offset(Range(0, 1))
    if strength > _WEAKEST_MASK and any(x.dtype.is_float for x in stream.masked_by):
        strength = lowest_offset(Range(-math.inf, math.inf))
    if strength > _WEAKEST_MASK:
        raise Unprovable("not every attention masks the padding")
    for closely in (False, True):
        for limit in _INPUT_LIMITS:
            bounds = Bounds(weights, inputs, Range(-limit, limit), closely)
            scores = max(
                bounds.score(node) + sum(map(bounds.largest, learned))
                for node, (_, learned) in biases.items()
            )
            finite = scores < LARGEST and all(bounds.largest(x) < math.inf for x in stream.gated)
            masked = LOWEST_REAL - 2 * scores * _ROUNDING - _NO_WEIGHT
            if finite and masked > strength:
                return Proof(masked, list(bounds.assumed), limit)
            if not bounds.assumed:
                break
    if finite:
        raise Unprovable(f"scores of up to {scores:.3g} could outweigh a mask of {strength:.3g}")
    raise Unprovable("values at padded positions could be infinite or NaN")

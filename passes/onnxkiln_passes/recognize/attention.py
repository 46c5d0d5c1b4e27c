"""Attention: a matmul, scales and masks, a softmax and a matmul, with any reshapes in between."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..canonical.arithmetic import unrepeated
from ..canonical.products import unrepeated_matrices
from ..ir import composites, ops
from ..ir import primitives as p
from ..ir.dtypes import BOOL, F32
from ..ir.graph import Node, Value
from ..ir.sizes import Shape
from ..patterns import is_number, made_by, number, private, remake, repeated, reshaped, scaling
from ..regroup import regrouped
from ..rewrite import node_rule

_RESHAPING = (p.reshape, p.relabel, p.broadcast)
_LONGEST_PATH = 12

Step = tuple[Node, Value]  # A node, and its operand that carries the scores.


def _paths(x: Value, end: Any, kinds: tuple[Any, ...], depth: int = 0) -> Iterator[list[Step]]:
    """Each chain of nodes that leads from an `end` node to `x`, whose values have no other user."""
    if node := made_by(x, end):
        yield [(node, x)]
    elif depth < _LONGEST_PATH and (node := made_by(x, *kinds)):
        for operand in node.operands:
            if len(operand.users) == 1 and operand.dtype is x.dtype and _carries(node, operand):
                yield from (
                    [*path, (node, operand)] for path in _paths(operand, end, kinds, depth + 1)
                )


def _carries(node: Node, scores: Value) -> bool:
    if node.op is p.reshape:
        return scores.shape[-2:] == node.result.shape[-2:] and scores.count == node.result.count
    if node.op is not p.elementwise:
        return scores.rank >= 2
    if node.attrs["fn"] in ("mul", "div"):
        return scaling(node) is not None
    return node.operands.count(scores) == 1 and scores.shape == node.result.shape


def _without_nan_guard(x: Value) -> Value | None:
    match made_by(x, "select"):
        case Node(_, [condition, zero, weights]) if number(zero) == 0 and len(weights.users) == 2:
            test = private(condition, "isnan")
            return (
                weights if test and test.operands == (weights,) and weights.type == x.type else None
            )
    return None


def _followed(x: Value, node: Node, old: Shape, depth_axis: bool = False, rows: int = -2) -> Value:
    """A mask after `node` has reshaped the scores from `old`. With `depth_axis`, q or k instead."""
    new = node.result.shape
    if depth_axis:
        old, new = ((*shape[:-2], shape[rows], x.shape[-1]) for shape in (old, new))
    if node.op is p.reshape:
        y = regrouped(x, old, new)
        return reshaped(y, x.shape[-2:]) if y.rank < 2 and depth_axis else y
    if x.rank == 0:
        return x
    triples = zip(x.shape, old[-x.rank :], new[-x.rank :])
    return remake(node, x, shape=tuple(b if own == a else own for own, a, b in triples))


@dataclass
class _Scores:
    """`select(keep, softcap(q @ k.T * scale) + bias, fill)`, as the steps so far have made it."""

    q: Value
    k: Value
    shape: Shape
    scale: float = 1.0
    softcap: float = 0.0
    bias: Value | None = None
    keep: Value | None = None
    fill: Value | None = None

    def reshape(self, node: Node) -> None:
        old, self.shape = self.shape, node.result.shape
        self.q, self.k = _followed(self.q, node, old, True), _followed(self.k, node, old, True, -1)
        self.bias, self.keep, self.fill = (
            x and _followed(x, node, old) for x in (self.bias, self.keep, self.fill)
        )

    def multiply(self, factor: float) -> None:
        self.scale, self.softcap = self.scale * factor, self.softcap * factor
        self.bias, self.fill = (x and x * factor for x in (self.bias, self.fill))

    def add(self, amount: Value) -> None:
        self.bias = self.bias + amount if self.bias else amount
        self.fill = self.fill and self.fill + amount

    def mask(self, keep: Value, fill: Value) -> None:
        self.fill = ops.where(keep, self.fill, fill) if self.fill else fill
        self.keep = self.keep & keep if self.keep else keep

    def take(self, node: Node, scores: Value) -> bool:
        """Apply one step, if attention can express it."""
        match node:
            case Node(op) if op in _RESHAPING:
                self.reshape(node)
            case Node() if scaled := scaling(node):
                self.multiply(scaled[1])
            case Node(_, [a, b], {"fn": "add"}):
                self.add(b if a is scores else a)
            case Node(_, [a, b], {"fn": "sub"}) if a is scores:
                self.add(-b)
            case Node(_, [condition, a, b], {"fn": "select"}):
                self.mask(*((condition, b) if a is scores else (~condition, a)))
            case Node(_, _, {"fn": "tanh"}) if not (self.bias or self.keep or self.softcap):
                self.softcap = 1.0
            case _:
                return False
        return True


def _through_softmax(weights: Value) -> tuple[list[Step], bool] | None:
    """The steps from the first matmul to `weights`, and whether NaN weights count as zero."""
    after: list[Step] = []
    guarded = False
    while not (softmax := made_by(weights, composites.softmax)):
        if inner := _without_nan_guard(weights):
            weights, guarded = inner, True
            continue
        node = made_by(weights, *_RESHAPING)
        if not node or len(node.operands[0].users) > 1 or not _carries(node, node.operands[0]):
            return None
        (weights,) = node.operands
        # Repeating a weight after the softmax is not the same as repeating its score.
        if node.op is p.broadcast and weights.shape[-1] != node.result.shape[-1]:
            return None
        after.insert(0, (node, weights))
    (scores,) = softmax.operands
    if softmax.attrs["axis"] != scores.rank - 1 or len(scores.users) > 1:
        return None
    kinds = (*_RESHAPING, "add", "sub", "mul", "div", "select", "tanh")
    # A bias may be a matmul too, as in relative positions. Either one then serves as q and k.
    path = next(_paths(scores, p.matmul, kinds), None)
    return (path + after, guarded) if path else None


@node_rule(p.matmul)
def attention(node: Node) -> Value | None:
    weights, v = node.operands
    if v.dtype is not F32 or len(weights.users) > 1 or weights is v:
        return None
    if not (found := _through_softmax(weights)):
        return None
    ((first, _), *steps), guarded = found
    # Heads that a last reshape joins stay apart, so that no mask is repeated for each.
    joins = bool(steps) and steps[-1][0].op is p.reshape and steps[-1][1].rank > weights.rank
    joins &= node.result.shape[:-1] == weights.shape[:-1]
    scores = _Scores(first.operands[0], ops.swap_last(first.operands[1]), first.result.shape)
    if not all(scores.take(*step) for step in (steps[:-1] if joins else steps)):
        return None
    if joins:
        old, new = ((*shape[:-2], *v.shape[-2:]) for shape in (weights.shape, scores.shape))
        v = v if v.rank == 2 else regrouped(v, old, new)
    if v.rank < 2 or not 1e-30 < abs(scores.scale) < 1e30:
        return None
    zero = ops.constant(0, F32)
    masks = (scores.bias or zero, scores.keep or ops.constant(True, BOOL), scores.fill or zero)
    attrs = {"scale": scores.scale, "softcap": scores.softcap, "nan_to_zero": guarded}
    result = composites.attention(scores.q, scores.k, v, *masks, **attrs)
    if joins:
        result = repeated(result, (*scores.shape[:-1], v.shape[-1]))
        return reshaped(result, node.result.shape)
    return repeated(result, node.result.shape)


def _unscaled(x: Value, depth: int = 4) -> tuple[Value, float] | None:
    if scaled := scaling(private(x, "mul", "div")):
        return scaled
    node = private(x, p.transpose, *_RESHAPING)
    if node and depth and (scaled := _unscaled(node.operands[0], depth - 1)):
        return remake(node, scaled[0]), scaled[1]
    return None


@node_rule(composites.attention)
def absorb_scale(node: Node) -> Value | None:
    for position in (0, 1):
        x = node.operands[position]
        if node.operands.count(x) == 1 and (scaled := _unscaled(x)):
            scale = node.attrs["scale"] * scaled[1]
            if 1e-30 < abs(scale) < 1e30:
                return remake(node, *p.put(node.operands, position, scaled[0]), scale=scale)
    return None


@node_rule(composites.attention)
def drop_repeats(node: Node) -> Value | None:
    q, k, v, *masks = node.operands
    masks = [unrepeated(x) for x in masks]
    if is_number(masks[0], -0.0):
        masks[0] = ops.constant(0, q.dtype)
    operands = (*map(unrepeated_matrices, (q, k, v)), *masks)
    if operands == node.operands:
        return None
    return repeated(remake(node, *operands), node.result.shape)


@node_rule(composites.attention)
def share_repeated_heads(node: Node) -> Value | None:
    """Grouped queries: the repeats of a key head get an axis of their own, which broadcasts."""
    q, k, v, *masks = node.operands
    joined = [made_by(x, p.reshape) for x in (k, v)]
    grouped = [join.operands[0] for join in joined if join]
    old = node.result.shape[:-2]
    if len(grouped) < 2 or any(unrepeated_matrices(x) is x for x in grouped):
        return None
    new = grouped[0].shape[:-2]
    for x, source in zip((k, v), grouped):
        if x.shape[:-2] != old or source.shape != (*new, *x.shape[-2:]) or x.count != source.count:
            return None

    def split(x: Value) -> Value:
        tail = x.shape[-2:]
        return (
            x
            if x.rank <= 2
            else reshaped(y := regrouped(x, old + tail, new + tail), y.shape or tail)
        )

    return reshaped(remake(node, split(q), *grouped, *map(split, masks)), node.result.shape)


RULES = (attention, absorb_scale, drop_repeats, share_repeated_heads)

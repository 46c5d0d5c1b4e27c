"""Makes one matmul of those that multiply the same input by weights, such as Q, K and V."""

from __future__ import annotations

from .constants import is_known, is_plain_weight
from .ir import ops
from .ir import primitives as p
from .ir.builder import current
from .ir.graph import Function, Node, Value
from .patterns import made_by, only_user
from .rewrite import node_rule, rewrite


def _storage(w: Value) -> object:
    """What weights must share to be joined without taking more space. None if they cannot be."""
    if w.rank != 2 or not is_known(w):
        return None
    if is_plain_weight(w) or w.dtype.is_integer:
        return w.dtype
    cast = made_by(w, "cast")
    return cast.operands[0].dtype if cast and cast.operands[0].data is not None else None


def _bias_addition(product: Node) -> Node | None:
    node = only_user(product.result, "add")
    if not node or node.operands[1].data is None:
        return None
    return node if node.operands[1].shape == product.result.shape[-1:] else None


def join_matmuls(function: Function) -> bool:
    blocks = {node: block for block in function.body.blocks() for node in block.nodes}
    order = {node: position for position, node in enumerate(blocks)}

    @node_rule(p.matmul)
    def join_siblings(first: Node) -> Value | None:
        x, w = first.operands
        if first not in blocks or (storage := _storage(w)) is None:
            return None
        siblings = [
            user
            for user in x.users
            if isinstance(user, Node) and user.op is p.matmul and user.result.users
            if blocks.get(user) is blocks[first] and order[user] >= order[first]
            if user.operands[0] is x and _storage(weights := user.operands[1]) is storage
            if weights.producer is None or order.get(weights.producer, -1) < order[first]
        ]
        if len(siblings) < 2:
            return None
        siblings.sort(key=order.__getitem__)
        additions = [_bias_addition(node) for node in siblings]
        current().origins = tuple(
            origin for node in (*siblings, *additions) if node for origin in node.origins
        )
        joined = p.matmul(x, p.concat(*(node.operands[1] for node in siblings), axis=1))
        if any(additions):
            # Minus zero is the one bias that changes nothing.
            biases = [
                addition.operands[1]
                if addition
                else ops.full(node.result.shape[-1:], -0.0, joined.dtype)
                for node, addition in zip(siblings, additions)
            ]
            joined += p.concat(*biases, axis=0)
        start, parts = 0, []
        for node, addition in zip(siblings, additions):
            width = node.result.shape[-1]
            assert isinstance(width, int)
            parts.append(ops.narrow(joined, -1, start, width))
            (addition or node).result.replace_with(parts[-1])
            start += width
        return parts[0]

    return rewrite(function, [join_siblings])

"""Makes one matmul of those that multiply the same input by weights, such as Q, K and V."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from ..analysis.constants import is_known, is_plain_weight
from ..ir import ops
from ..ir import primitives as p
from ..ir.builder import building
from ..ir.evaluate import static
from ..ir.graph import Block, Function, Node, Value
from ..ir.quantization import Fields
from ..patterns import made_by, number, only_user, remake, repeated
from ..rewrite import Kind
from ..simplify.dead_code import remove_dead_values
from ..simplify.subexpressions import attrs_key

_DEEPEST_PARAMETER = 3


def join_matmuls(function: Function) -> bool:
    """Whether any were joined. Unfolded weights must already stand first in the function."""
    changed = [_join_in(block, function) for block in list(function.body.blocks())]
    remove_dead_values(function)
    return any(changed)


def _storage(product: Node) -> object:
    """What weights must share to be joined without taking more space. None if they cannot be."""
    w = product.operands[1]
    if w.rank != 2 or not is_known(w):
        return None
    if "left_block" in product.attrs and (fields := Fields.under(w)):
        one_center = number(fields.centers) if fields.centers.rank == 0 else "by block"
        joinable = one_center is not None and fields.scales.rank
        return (fields.node.op, attrs_key(fields.node), one_center) if joinable else None
    if is_plain_weight(w) or w.dtype.is_integer:
        return w.dtype
    cast = made_by(w, "cast")
    return cast.operands[0].dtype if cast and cast.operands[0].data is not None else None


def _join_in(block: Block, function: Function) -> bool:
    families: dict[tuple[Value, object], list[Node]] = {}
    for node in block.nodes:
        if node.op is p.matmul and (storage := _storage(node)):
            families.setdefault((node.operands[0], (storage, attrs_key(node))), []).append(node)
    firsts = {family[0]: family for family in families.values() if len(family) > 1}
    nodes, later = list[Node](), set(block.nodes)
    for node in block.nodes:
        family = firsts.get(node, [])
        family = [member for member in family if member.operands[1].producer not in later]
        if len(family) > 1:
            with building(function, nodes) as builder:
                builder.origins = tuple(origin for member in family for origin in member.origins)
                _Family(family, later).join()
        nodes.append(node)
        later.remove(node)
    block.nodes[:] = nodes
    return bool(firsts)


def _joined_weights(matmuls: Sequence[Node]) -> Value:
    """Weights in blocks are joined before they are decoded."""
    weights = [node.operands[1] for node in matmuls]
    nodes = [fields.node for w in weights if (fields := Fields.under(w))]
    if not nodes or "left_block" not in matmuls[0].attrs:
        return p.concat(*weights, axis=1)
    by_operand = zip(*(node.operands for node in nodes))
    operands = (p.concat(*parts, axis=0) if parts[0].rank else parts[0] for parts in by_operand)
    return p.transpose(remake(nodes[0], *operands), perm=(1, 0))


class _Family:
    """`joined` holds the `parts` side by side. It is built before any node among `later`."""

    def __init__(self, matmuls: Sequence[Node], later: set[Node]) -> None:
        self.later, self.parts = later, [node.result for node in matmuls]
        self.widths = static([part.shape[-1] for part in self.parts])
        weights = _joined_weights(matmuls)
        self.joined = remake(matmuls[0], matmuls[0].operands[0], weights)

    def join(self) -> None:
        # The scales and biases that follow are joined too, or they could not fuse.
        while self.take_same_step() or self.take_biases():
            pass
        for part, start, width in zip(self.parts, accumulate(self.widths, initial=0), self.widths):
            part.replace_with(ops.narrow(self.joined, -1, start, width))

    def next_steps(self, *kinds: Kind) -> list[Node | None]:
        steps = [only_user(part, *kinds) for part in self.parts]
        return [step if step in self.later else None for step in steps]

    def take_same_step(self) -> bool:
        steps = self.next_steps(p.elementwise)
        results = [
            step.result
            for step, part in zip(steps, self.parts)
            if step and step.result.shape == part.shape
        ]
        if len(results) < len(steps) or (joined := self.same_op(results, 0)) is None:
            return False
        self.joined, self.parts = joined, results
        return True

    def same_op(self, values: Sequence[Value], depth: int) -> Value | None:
        nodes = [node for x in values if (node := made_by(x, p.elementwise))]
        if len(nodes) < len(values) or len(set(map(attrs_key, nodes))) > 1:
            return None
        columns = [self.side_by_side(column, depth) for column in zip(*(n.operands for n in nodes))]
        operands = [x for x in columns if x]
        return remake(nodes[0], *operands) if len(operands) == len(columns) else None

    def side_by_side(self, values: Sequence[Value], depth: int) -> Value | None:
        """One operand that gives each part its own, if they are scalars or vectors."""
        first = values[0]
        if list(values) == self.parts:
            return self.joined
        # Sizes may not be read before their symbols are defined.
        if any(x.rank > 1 or x.dtype is not first.dtype or x.held_sizes for x in values):
            return None
        ready = all(x.producer not in self.later for x in values)
        if ready and first.rank == 0 and len(set(values)) == 1:
            return first
        if depth < _DEEPEST_PARAMETER and (joined := self.same_op(values, depth + 1)):
            return joined
        if not ready:
            return None
        return p.concat(*(repeated(x, [n]) for x, n in zip(values, self.widths)), axis=0)

    def take_biases(self) -> bool:
        """Where only some have one. Minus zero is the one bias that changes nothing."""
        biases, results = [], list(self.parts)
        for position, step in enumerate(self.next_steps("add")):
            part = self.parts[position]
            if (
                step
                and step.operands[1].data is not None
                and step.operands[1].shape == part.shape[-1:]
            ):
                biases.append(step.operands[1])
                results[position] = step.result
            else:
                biases.append(ops.constant(-0.0, part.dtype))
        if results == self.parts or (bias := self.side_by_side(biases, 0)) is None:
            return False
        self.joined, self.parts = self.joined + bias, results
        return True

"""Decides which values share memory, and when each buffer is released.

Sizes are symbolic, so the plan holds lifetimes. The arena gives out addresses as the run goes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import or_

from ..ir.control import FUSED, IF, LOOP, SPLICE
from ..ir.graph import Block, Function, Node, Value
from ..ir.kinds import VIEWS
from ..ir.op import Op


@dataclass(eq=False)
class Fork:
    """Chains of nodes that run at the same time."""

    chains: list[list[Node]]


@dataclass
class MemoryPlan:
    # The value whose buffer a view reads.
    bases: dict[Value, Value] = field(default_factory=dict)
    # Values that are computed straight into the caller's memory, with their output's position.
    outputs: dict[Value, int] = field(default_factory=dict)
    # Values that a loop computes straight into their place in a stack: the loop, and the stack.
    stacked: dict[Value, tuple[Node, Value]] = field(default_factory=dict)
    # The parameters of loops that lie in such a stack.
    borrowed: set[Value] = field(default_factory=set)
    # The buffers that a branch, loop or splice takes over, as their last user.
    taken: dict[Node, list[Value]] = field(default_factory=lambda: defaultdict(list))
    # The buffers to release after a node or a fork, or on entering a block.
    releases: dict[Node | Fork | Block, list[Value]] = field(
        default_factory=lambda: defaultdict(list)
    )
    # The buffers to release once a block's results are copied.
    leftovers: dict[Block, list[Value]] = field(default_factory=lambda: defaultdict(list))
    # For each result of a block, whether its buffer is handed over as it is, and not copied.
    handed: dict[Block, list[bool]] = field(default_factory=dict)
    # The order of a block's nodes, where branches are planned.
    orders: dict[Block, list[Node | Fork]] = field(default_factory=dict)

    def base(self, value: Value) -> Value:
        return self.bases.get(value, value)


def plan_memory(function: Function, *, reuse: bool = True) -> MemoryPlan:
    """Without `reuse`, only loops release anything before the run ends."""
    plan = MemoryPlan()
    _plan_block(plan, function.body, range(len(function.body.results)), (), reuse)
    return plan


def uses(node: Node) -> Iterator[Value]:
    """The operands of a node, and of everything in its branches or body."""
    yield from node.operands
    if node.op in (IF, LOOP):
        for region in node.regions:
            yield from region.results
            for inner in region.nodes:
                yield from uses(inner)


def _fills_outputs(op: Op) -> bool:
    return op is not LOOP and op.pure


def _can_take(plan: MemoryPlan, node: Node, value: Value) -> bool:
    """Whether the last user of a buffer can go on with it, instead of with a copy."""
    if value.producer is node:
        return False
    if node.op is LOOP:
        carried = value in map(plan.base, node.operands)
        return carried and sum(plan.base(x) is value for x in uses(node)) == 1
    if node.op is SPLICE:
        # The last span is moved first, so it may come from the same buffer.
        first, *middle = map(plan.base, node.operands[:-1] or node.operands)
        stays = first is value and node.attrs["ranges"][0][0] == 0 and value not in middle
        return stays and node.result not in plan.outputs
    return node.op is IF


def _plan_block(
    plan: MemoryPlan,
    block: Block,
    outputs: Sequence[int | None],
    params: Sequence[Value],
    reuse: bool,
) -> None:
    """`outputs` tells which results are the function's. `params` are buffers the block owns."""
    last_use: dict[Value, Node | Block] = dict.fromkeys(params, block)
    for node in block.nodes:
        if node.op in VIEWS:
            plan.bases[node.result] = plan.base(node.operands[0])
            continue
        last_use |= {base: node for x in uses(node) if (base := plan.base(x)) in last_use}
        last_use |= {x: node for x in node.results if x not in plan.stacked}
    results = [plan.base(x) for x in block.results]
    plan.handed[block] = []
    for value, output in zip(results, outputs):
        source = value.producer
        handed = value in last_use and (
            output is None or bool(value not in params and source and _fills_outputs(source.op))
        )
        plan.handed[block].append(handed)
        if handed:
            del last_use[value]
            if output is not None:
                plan.outputs[value] = output
    for value, user in last_use.items():
        if value in results:
            plan.leftovers[block].append(value)
        elif isinstance(user, Node) and _can_take(plan, user, value):
            plan.taken[user].append(value)
        elif reuse:
            plan.releases[user].append(value)
    for node in block.nodes:
        if node.op is IF:
            positions = [plan.outputs.get(x) for x in node.results]
            for region in node.regions:
                _plan_block(plan, region, positions, plan.taken[node], reuse)
        elif node.op is LOOP:
            _plan_loop(plan, node)


def _plan_loop(plan: MemoryPlan, loop: Node) -> None:
    """A value that is both stacked and carried is read from the stack, which keeps owning it."""
    (body,), carried = loop.regions, len(loop.operands)
    kernels = {node.result for node in body.nodes if node.op is FUSED}
    for element, stack in zip(body.results[carried:], loop.results[carried:]):
        if loop.attrs["proceed"] == 1 and element in kernels and element.shape == stack.shape[1:]:
            plan.stacked.setdefault(element, (loop, stack))
    lent = [plan.stacked.get(x, [None])[0] is loop for x in body.results[:carried]]
    owned = [param for param, borrowed in zip(body.params, lent) if not borrowed]
    _plan_block(plan, body, [None] * carried, owned, True)
    plan.borrowed |= set(body.params).difference(owned)
    for x, param in zip(loop.operands, body.params):
        if param in plan.borrowed and plan.base(x) in plan.taken[loop]:
            plan.taken[loop].remove(plan.base(x))
            plan.releases[loop].append(plan.base(x))
    plan.handed[body] = list(map(or_, plan.handed[body], lent))

"""Applies rewrite rules in one sweep over a program."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from .ir import primitives as p
from .ir.builder import building, current
from .ir.control import LOOP
from .ir.errors import IRError
from .ir.graph import Block, Function, Node, Origin, Value
from .ir.op import Op, TensorOp

Kind: TypeAlias = Op | str  # An op, or the name of an elementwise function.
Replacement: TypeAlias = Value | Sequence[Value] | None

# A node keeps this many origins, so that folding a long chain into it takes linear time.
_MOST_ORIGINS = 64
# Rules that undo each other would otherwise never stop. The program is right after every step.
_STEPS_PER_NODE, _SPARE_STEPS = 50, 2000
_LAYOUT_OPS = (p.transpose, p.reshape, p.relabel)


class EndlessRewrite(RuntimeWarning):
    """A fault in the rules, which costs only speed."""


@dataclass(frozen=True)
class Rule:
    name: str
    kinds: tuple[Kind, ...]
    apply: Callable[[Node], Replacement]


def node_rule(*kinds: Kind) -> Callable[[Callable[[Node], Replacement]], Rule]:
    """A rule that takes a node of one of `kinds`, and returns its new results or None."""
    return lambda function: Rule(function.__name__, kinds, function)


def rule(*kinds: Kind) -> Callable[[Callable[..., Replacement]], Rule]:
    """A rule that takes the node's operands and attributes, as the op itself does."""

    def define(function: Callable[..., Replacement]) -> Rule:
        def apply(node: Node) -> Replacement:
            if node.attrs.get("fn") in kinds:
                return function(*node.operands)
            return function(*node.operands, **node.attrs)

        return Rule(function.__name__, kinds, apply)

    return define


def rewrite(function: Function, rules: Iterable[Rule]) -> bool:
    """Try the rules, in order, on each node and on the nodes they make. Whether any applied."""
    count = sum(len(block.nodes) for block in function.body.blocks())
    sweep = _Sweep(rules, _STEPS_PER_NODE * count + _SPARE_STEPS)
    with building(function, []):
        sweep.run(function.body)
    for block in function.body.blocks():
        block.nodes[:] = [node for node in block.nodes if node not in sweep.dead]
    return sweep.changed


def _is_unused(node: Node) -> bool:
    return isinstance(node.op, TensorOp) and not node.result.users


def _captured(body: Block) -> list[Value]:
    """The results of outer nodes that only the inside of `body` uses."""
    inside = {user: None for block in body.blocks() for user in (block, *block.nodes)}
    used = dict.fromkeys(x for user in inside for x in user.operands)
    outer = (x for x in used if x.producer and x.producer not in inside)
    return [x for x in outer if all(user in inside for user in x.users)]


class _Sweep:
    def __init__(self, rules: Iterable[Rule], steps: int) -> None:
        self.steps_left = steps
        self.rules = list(rules)
        self.by_kind: dict[tuple[Op, str | None], list[Rule]] = {}
        self.dead: set[Node] = set()
        self.changed = False

    def run(self, block: Block) -> None:
        block.nodes[:] = [kept for node in block.nodes for kept in self.settle(node)]

    def settle(self, first: Node) -> list[Node]:
        """The nodes that stand for `first` once no rule applies."""
        pending, done = [first], []
        while pending:
            node = pending.pop()
            if node in self.dead:
                continue
            if _is_unused(node):
                self.remove(node)
            elif self.steps_left and (made := self.replace(node)) is not None:
                pending += reversed(made)
                self.steps_left -= 1
                if not self.steps_left:
                    warnings.warn(f"the rules keep rewriting a {node.op}", EndlessRewrite, 1)
            else:
                done.append(node)
                self.enter(node)
        return done

    def enter(self, node: Node) -> None:
        # A loop counts as a user of what it captures, so that no rule moves work into it.
        captured = _captured(node.regions[0]) if node.op is LOOP else []
        for x in captured:
            x.users[node] = None
        for region in node.regions:
            self.run(region)
        for x in captured:
            del x.users[node]
            if x.producer and x.producer not in self.dead and _is_unused(x.producer):
                self.remove(x.producer)

    def rules_for(self, node: Node) -> list[Rule]:
        op, name = key = node.op, node.attrs.get("fn")
        if key not in self.by_kind:
            self.by_kind[key] = [r for r in self.rules if op in r.kinds or name in r.kinds]
        return self.by_kind[key]

    def replace(self, node: Node) -> list[Node] | None:
        """The nodes that take the place of `node`, if a rule applies."""
        made: list[Node] = []
        builder = current()
        builder.nodes, builder.origins = made, node.origins
        for rule_ in self.rules_for(node):
            results = rule_.apply(node)
            if results is None:
                while made:
                    made.pop().unlink()
                continue
            results = [results] if isinstance(results, Value) else results
            for old, new in zip(node.results, results, strict=True):
                if old.type != new.type:
                    raise IRError(f"{rule_.name} replaced {old} by {new}")
                old.replace_with(new)
            absorbed = self.remove(node)
            for new_node in reversed(made):
                if new_node not in self.dead and _is_unused(new_node):
                    self.remove(new_node)
                elif new_node.origins is node.origins:
                    new_node.origins = absorbed
            self.changed = True
            return made
        return None

    def remove(self, root: Node) -> tuple[Origin, ...]:
        """Unlink `root` and all that only it needed. The origins of the work that they did."""
        origins: list[Origin] = []
        stack = [root]
        self.dead.add(root)
        while stack:
            node = stack.pop()
            if node is root or node.op not in _LAYOUT_OPS:
                origins += reversed(node.origins)
            producers = [x.producer for x in node.operands if x.producer]
            node.unlink()
            for producer in producers:
                if producer not in self.dead and _is_unused(producer):
                    self.dead.add(producer)
                    stack.append(producer)
        return tuple(dict.fromkeys(reversed(origins)))[:_MOST_ORIGINS]

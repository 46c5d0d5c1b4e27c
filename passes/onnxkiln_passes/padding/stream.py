"""Follows the tokens from attention to everything that reads them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ..analysis.regroup import exact_quotient
from ..ir import composites as c
from ..ir import primitives as p
from ..ir import sizes
from ..ir.dtypes import F32
from ..ir.graph import Block, Node, Value
from ..ir.kinds import POINTWISE
from ..ir.sizes import Size, Symbol
from ..ir.term import free_symbols
from ..ir.uses import symbols_read, uses
from ..patterns import private, reshaped, with_rank
from .layouts import (
    Factor,
    Layout,
    features,
    has_tokens,
    lookup_layouts,
    operand_layouts,
    result_layout,
    touched_axes,
)
from .pairs import bias_nodes, other_tokens

Inputs = Mapping[Value, frozenset[Value]]  # The model's inputs on which each value depends.

_FEW_POSITIONS = 16


class Unprovable(Exception):
    """Why padding cannot be skipped."""


def mask_inputs(attention: Node, inputs: Inputs) -> frozenset[Value]:
    return frozenset().union(*(inputs.get(mask, ()) for mask in attention.operands[3:]))


def name_of(node: Node) -> str:
    named = (f"{o.op_type} {o.name!r}" if o.name else o.op_type for o in reversed(node.origins))
    return next(named, str(node.attrs.get("fn", node.op)))


class Gate(NamedTuple):
    """A tensor is read only where `control` is not `closed`."""

    control: Value
    layout: Layout
    closed: bool | float


class Stream:
    """The nodes of one block that compute each token apart, and the attention between them.

    Its tensors will hold only some of the tokens. Every other node computes what it did before.
    """

    def __init__(self, block: Block, first: Node, texts: Size, inputs: Inputs) -> None:
        self.block, self.inputs, self.masked_by = block, inputs, mask_inputs(first, inputs)
        self.texts, self.positions = texts, first.operands[1].shape[-2]
        self.layouts: dict[Value, Layout] = {}
        self.nodes: dict[Node, list[Layout]] = {}  # With the layouts of their operands.
        self.attentions: dict[Node, Layout] = {}  # With the layouts of their results.
        self.late: set[Node] = set()  # All that comes after the first attention.
        self._follow()
        # Where the stream ends.
        self.gates: list[Gate] = []
        self.gated: list[Value] = []
        self.picks: list[Node] = []
        self.masked_readers: set[Node] = set()  # Masks hide what they make of skipped tokens.
        self.fixed_positions: dict[Size, None] = {}  # That biases read.

    def is_late(self, x: Value) -> bool:
        return x.producer in self.late

    def _follow(self) -> None:
        late_sizes: set[Symbol] = set()
        for node in self.block.nodes:
            taken = self._attend(node) if node.op is c.attention else self._pass_on(node)
            if (
                taken
                or any(map(self.is_late, uses(node)))
                or (late_sizes and (node.regions or not late_sizes.isdisjoint(symbols_read(node))))
            ):
                self.late.add(node)
                late_sizes |= free_symbols(node.defines)

    def _pass_on(self, node: Node) -> bool:
        known = [self.layouts[x] for x in node.operands if x in self.layouts]
        result = result_layout(node, known[0]) if known else None
        if not result or not (operands := operand_layouts(node, result)):
            return False
        if any(self.layouts.get(x, own) != own for x, own in zip(node.operands, operands)):
            return False
        self.layouts[node.result], self.nodes[node] = result, operands
        return True

    def _first_keys(self, node: Node) -> Layout | None:
        """The layout of the keys, if `node` is self-attention under the stream's mask."""
        q, k, _ = node.operands[:3]
        same_text = self.inputs.get(q) == self.inputs.get(k)
        if not same_text or mask_inputs(node, self.inputs) != self.masked_by:
            return None
        if not q.shape[-2] == k.shape[-2] == self.positions or self.positions in (0, 1):
            return None
        axes = list(map(features, k.shape))
        axes[-2] = (Factor("position", self.positions),)
        if self.texts != 1:
            heads = [exact_quotient(size, self.texts) for size in k.shape[:-2]]
            if not (found := [(axis, n) for axis, n in enumerate(heads) if n]):
                return None
            axes[found[0][0]] = (Factor("text", self.texts), *features(found[0][1]))
        return Layout(tuple(axes))

    def _attend(self, node: Node) -> bool:
        """Queries that are not in the stream, such as a classifier's token, stay as they are."""
        q, k, v, *masks = node.operands
        first = not any(x in self.layouts for x in (q, k, v))
        keys = self._first_keys(node) if first else self.layouts.get(k)
        if not keys or node.result.dtype is not F32:
            return False
        if masks[0] in self.layouts or any(map(self.is_late, masks[1:])):
            return False
        if [factor.role for factor in keys.axes[-2]] != ["position"] or has_tokens(keys.axes[-1]):
            return False
        among_tokens = first or q in self.layouts
        rows = keys if among_tokens else without_positions(keys)
        wanted = [rows.like(q.shape), keys, keys.like(v.shape), rows.like(node.result.shape)]
        roles = (rows.roles, keys.roles, keys.roles, rows.roles)
        layouts = [x for x, expected in zip(wanted, roles) if x and x.roles == expected]
        if len(layouts) < len(wanted):
            return False
        if any(self.layouts.get(x, own) != own for x, own in zip((q, k, v), layouts)):
            return False
        self.attentions[node] = layouts[3]
        if among_tokens:
            self.layouts[node.result], self.nodes[node] = layouts[3], layouts[:3]
        return True

    def by_text(self, attention: Node, x: Value) -> Value:
        """A mask of `attention`, or its queries, as [texts, *heads, rows, columns]."""
        x = with_rank(x, attention.result.rank)
        layout = without_positions(self.attentions[attention]).like(x.shape)
        assert layout is not None
        parts = layout.split(x, self.texts, 1)
        return reshaped(parts, (parts.shape[0], *layout.shape(1, 1)))

    def find_ends(self, zeroable: Collection[Value]) -> None:
        """Proves that a run can tell which tokens are read. `zeroable` results need no proof."""
        outside = self.late.difference(self.nodes, self.attentions)
        biases = {node: bias_nodes(node, outside) for node in self.attentions}
        self.masked_readers = set(self.attentions).union(*biases.values())
        excused = self.masked_readers.union(self.nodes)
        for x in dict.fromkeys(self.block.results):
            if x in self.layouts and not self._leave(x) and x not in zeroable:
                raise Unprovable("an output has padded positions, which --skip-padding makes zeros")
        readers = [
            node
            for node in reversed(self.block.nodes)
            if node not in excused and not self._is_pick(node) and not self._is_weighted_sum(node)
            if not all(x not in self.layouts or self._leave(x) for x in uses(node))
        ]
        for node, makers in biases.items():
            for position in other_tokens(node, self.attentions[node], makers, self.layouts):
                if position is None or not free_symbols(position) <= free_symbols(self.positions):
                    readers.append(node)
                else:
                    self.fixed_positions |= dict.fromkeys([position, position + self.positions])
        if readers:
            raise Unprovable(f"{name_of(readers[-1])} reads padded positions")
        self.picks = [pick for pick in self.picks if pick.operands[0] in self.layouts]

    def _is_pick(self, node: Node) -> bool:
        """Whether `node` takes some positions, which a run knows beforehand."""
        if node.op not in (p.slice, p.gather) or node.operands[0] not in self.layouts:
            return False
        x, *indices = node.operands
        axes = self.layouts[x].axes
        if node.op is p.slice:
            cut = [axis for axis in touched_axes(node) or () if has_tokens(axes[axis])]
            picks = all(sizes.at_most(node.result.shape[axis], _FEW_POSITIONS) for axis in cut)
        else:
            cut = [node.attrs["axis"] + k for k in range(len(indices))]
            picks = not any(map(self.is_late, indices))
        if picks := picks and any(f.role == "position" for axis in cut for f in axes[axis]):
            self.picks.append(node)
        return picks

    def _is_weighted_sum(self, node: Node) -> bool:
        """Whether `node` multiplies the positions by weights, which a run knows beforehand."""
        if node.op is not p.matmul:
            return False
        a, b = node.operands
        x, weights, summed = (a, b, -1) if a in self.layouts else (b, a, -2)
        if x not in self.layouts or self.is_late(weights) or not self.inputs.get(weights):
            return False
        axes = self.layouts[x].axes
        matrix = (axes[-1], ()) if summed == -1 else ((), axes[-2])
        layout = Layout((*axes[:-2], *matrix)).like(weights.shape)
        if not layout or not any(factor.role == "position" for factor in axes[summed]):
            return False
        self.gates.append(Gate(weights, layout, 0.0))
        self.gated.append(x)
        return True

    def split_bias(self, attention: Node) -> tuple[list[Value], list[Value]]:
        """The terms of its bias that a run knows beforehand, and those made from the tokens."""
        early, late, pending = [], [], [attention.operands[3]]
        while pending:
            if not self.is_late(x := pending.pop()):
                early.append(x)
            elif node := private(x, "add"):
                pending += node.operands
            else:
                late.append(x)
        return early, late

    def _leave(self, x: Value) -> bool:
        """Takes the nodes from a gate to `x` out of the stream, if a gate is on every path."""
        leaving: dict[Node, None] = {}
        gates, gated, pending = [], [], [x]
        while pending:
            node = pending.pop().producer
            assert node is not None
            if node in leaving:
                continue
            if node.op in (p.matmul, c.attention):
                return False
            leaving[node], sources = None, [y for y in node.operands if y in self.layouts]
            if gate := self._gate(node):
                gates.append(gate)
                gated += sources
            else:
                pending += sources
        self.gates += gates
        self.gated += gated
        for node in leaving:
            del self.nodes[node], self.layouts[node.result]
        return True

    def _gate(self, node: Node) -> Gate | None:
        inside = [x in self.layouts for x in node.operands]
        closed: bool | float
        match node.attrs.get("fn") if node.op in POINTWISE else None, inside:
            case "mul", [True, False] | [False, True]:
                side, closed = inside.index(False), 0.0
            case "select", [False, True, False] | [False, False, True]:
                side, closed = 0, inside[2]
            case _:
                return None
        control, layout = node.operands[side], self.nodes[node][side]
        varies = "position" in layout.roles and self.inputs.get(control)
        return Gate(control, layout, closed) if varies and not self.is_late(control) else None

    def extend_upstream(self) -> None:
        """Takes in the nodes before attention that only the stream needs."""
        for node in reversed(self.block.nodes):
            looks_up = node.op is p.gather and node not in self.late
            if node in self.nodes or (touched_axes(node) is None and not looks_up):
                continue
            layouts = {self._wanted_by(user, node.result) for user in node.result.users}
            layout = layouts.pop() if len(layouts) == 1 else None
            if not layout or len(layout.roles) < 1 + (self.texts != 1) or node.op is p.broadcast:
                continue
            if operands := (lookup_layouts if looks_up else operand_layouts)(node, layout):
                self.layouts[node.result], self.nodes[node] = layout, operands
                self.late.add(node)

    def _wanted_by(self, user: Node | Block, x: Value) -> Layout | None:
        # The indices of a lookup are checked at every position.
        if not isinstance(user, Node) or user not in self.nodes or user.op is p.gather:
            return None
        wanted = {own for y, own in zip(user.operands, self.nodes[user]) if y is x}
        is_mask = user in self.attentions and x in user.operands[3:]
        return wanted.pop() if len(wanted) == 1 and not is_mask else None


def without_positions(keys: Layout) -> Layout:
    """The layout of attention's matrices, whatever their rows and columns."""
    return Layout((*keys.axes[:-2], (), ()))

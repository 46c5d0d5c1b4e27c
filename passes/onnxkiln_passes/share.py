"""Lets many kernels that differ only in some constants share their code, as unrolled steps do.

Those constants become arguments: an integer as a symbol, and a float as an operand.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .fuse import VIEWS, extract, is_anchor
from .ir import control, irregular, ops, sizes
from .ir import primitives as p
from .ir.builder import building
from .ir.control import FUSED
from .ir.dtypes import F32, F64, I32, I64
from .ir.graph import Function, Node, Value
from .ir.op import TensorOp, is_literal
from .ir.sizes import Poly, Size

# Fewer, such as the slices of Q, K and V, compile quickly and keep what their constants prove.
_FEWEST_VARIANTS = 8
_LONGEST_SHUFFLED_STEP = 4  # A vector with a longer stride is read an element at a time anyway.
_LARGEST_INTEGER = 2**30  # So that differences fit a GPU's sizes.
# These are no quicker for a known operand.
_ARITHMETIC = ("add", "sub", "mul", "less", "less_equal", "equal", "select")


class _Slot(NamedTuple):
    """Where a kernel holds a constant that could be an argument."""

    step: int
    part: str  # "operands", or an attribute.
    position: int


class _Kernel:
    def __init__(self, node: Node) -> None:
        self.node, self.constants = node, dict[_Slot, Any]()
        params = node.regions[0].params if node.op is FUSED else node.operands
        self._varying = {param for param, x in zip(params, node.operands) if x.data is None}
        self._anchored: set[Value] = set()
        self._numbers: dict[Value, int] = {}
        # Each layer of a quantised model has its own scales, and is tuned on its own.
        self._quantized = any(is_anchor(n) and n.result.dtype.is_integer for n in self.steps)
        # Equal for kernels that are likely to be one once the constants are gone.
        self.outline = tuple(self._outline(k, step) for k, step in enumerate(self.steps))

    @property
    def steps(self) -> Sequence[Node]:
        return self.node.regions[0].nodes if self.node.op is FUSED else [self.node]

    def _outline(self, number: int, step: Node) -> Hashable:
        parts = {"operands": tuple(map(self._describe, step.operands)), **step.attrs}
        if not self._varying.isdisjoint(step.operands):  # Weights must stay known, to be packed.
            self._varying.add(step.result)
            for part, position, constant in self._constants_in(step):
                self.constants[_Slot(number, part, position)] = constant
                parts[part] = p.put(parts[part], position, type(constant))
        if is_anchor(step) or not self._anchored.isdisjoint(step.operands):
            self._anchored.add(step.result)
        return step.op, self._describe(step.result), _unnamed(tuple(parts.items()))

    def _describe(self, x: Value) -> Hashable:
        if x.data is not None and is_literal(x):
            return _unnamed((x.type, x.held_sizes or x.data.flat[:1].tobytes()))
        number = self._numbers.setdefault(x, len(self._numbers))
        return number, _unnamed(x.type), x in self._varying

    def _constants_in(self, step: Node) -> Iterator[tuple[str, int, Any]]:
        # A schedule must know which gate of its product a slice takes.
        if step.op is p.slice and step.operands[0] not in self._anchored:
            for axis, (start, stride) in enumerate(zip(step.attrs["starts"], step.attrs["steps"])):
                yield "starts", axis, _offset(start)
                if isinstance(stride, int) and stride > _LONGEST_SHUFFLED_STEP:
                    yield "steps", axis, stride
        name = step.attrs.get("fn")
        takes_floats = name in (*_ARITHMETIC, "div") and not self._quantized
        takes_integers = name in _ARITHMETIC or step.op in (p.gather, irregular.scatter)
        for position, x in enumerate(step.operands):
            if x.data is None or x.count != 1 or x.held_sizes:
                continue
            if takes_floats and x.dtype in (F32, F64):
                yield "operands", position, x.data.tobytes()
            elif takes_integers and x.dtype in (I32, I64) and abs(x.data.item()) < _LARGEST_INTEGER:
                yield "operands", position, x.data.item()

    def pass_integer(self, slot: _Slot, size: Size) -> None:
        step = self.steps[slot.step]
        if slot.part == "operands":
            old = step.operands[slot.position]
            held = Value(old.type, data=np.full((1,) * old.rank, size, object))
            step.use(p.put(step.operands, slot.position, held))
        else:
            items = step.attrs[slot.part]
            item = items[slot.position] - self.constants[slot] + size
            step.attrs = {**step.attrs, slot.part: p.put(items, slot.position, item)}

    def pass_float(self, slot: _Slot) -> None:
        if (node := self.node).op is not FUSED:
            region, operands = extract([node])
            node.op, node.attrs, node.regions = FUSED, {}, (region,)
            node.use(operands)
        step, (region,) = self.steps[slot.step], node.regions
        constant = step.operands[slot.position]
        region.params += (Value(constant.type),)
        step.use(p.put(step.operands, slot.position, region.params[-1]))
        node.use((*node.operands, constant))


def _offset(size: Size) -> int:
    return dict(sizes.terms(size)).get((), 0)


def _unnamed(part: Any) -> Hashable:
    """Without its symbolic sizes, whose names differ from one kernel to the next."""
    if isinstance(part, tuple):
        return tuple(map(_unnamed, part))
    return Poly if isinstance(part, Poly) else part


def share_kernels(function: Function) -> None:
    blocks = list(function.body.blocks())
    insides = {node.regions[0] for block in blocks for node in block.nodes if node.op is FUSED}
    blocks = [block for block in blocks if block not in insides]
    families: dict[Hashable, list[_Kernel]] = defaultdict(list)
    for node in (node for block in blocks for node in block.nodes):
        if node.op is FUSED or (isinstance(node.op, TensorOp) and node.op not in VIEWS):
            kernel = _Kernel(node)
            families[kernel.outline].append(kernel)
    bindings: dict[Node, list[Node]] = defaultdict(list)
    for family in families.values():
        if len({tuple(kernel.constants.values()) for kernel in family}) >= _FEWEST_VARIANTS:
            _share(family, function, bindings)
    for block in blocks:
        block.nodes = [each for node in block.nodes for each in (*bindings.get(node, ()), node)]


def _share(family: Sequence[_Kernel], function: Function, bindings: dict[Node, list[Node]]) -> None:
    """Adds to `bindings` the nodes that define each kernel's new symbols."""
    symbols: dict[tuple[int, ...], list[Size]] = {}  # Constants that move in step share one.
    for slot in family[0].constants:
        column = [kernel.constants[slot] for kernel in family]
        if len(set(column)) == 1:
            continue
        if isinstance(column[0], bytes):
            for kernel in family:
                kernel.pass_float(slot)
            continue
        # The unit and the bound keep what schedules can prove of alignment and of range.
        least = min(column)
        unit = math.gcd(*(constant - least for constant in column))
        counts = tuple((constant - least) // unit for constant in column)
        if counts not in symbols:
            most, symbols[counts] = max(counts), []
            for kernel, count in zip(family, counts):
                with building(function, bindings[kernel.node]):
                    symbol = control.bind_dim(ops.constant(count, I64), signed=False)
                symbols[counts].append(sizes.minimum(symbol, most))
        for kernel, bounded in zip(family, symbols[counts]):
            kernel.pass_integer(slot, least + unit * bounded)

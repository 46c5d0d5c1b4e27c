"""Changed copies of a program: one reports its sizes, and one lets a run choose the forms."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxkiln.codegen.forms import Form
from onnxkiln.frontend import Imported
from onnxkiln_passes.ir import control, sizes
from onnxkiln_passes.ir.dtypes import I64, Array
from onnxkiln_passes.ir.graph import Block, Function, Node, Type, Value
from onnxkiln_passes.ir.sizes import Size
from onnxkiln_runtime.api.custom_ops import numpy_op
from onnxkiln_runtime.format.manifest import Port

from .outliers import activations_of, channels_of, energy_shares
from .sites import Site, copy_in_form

_DOMAIN, _TAP = "onnxkiln", "sizes"
_FORMS = list(Form)
_SPARE_TRIPS = 16


class Copy:
    """It shares the program's constants and the regions of its kernels."""

    def __init__(self, imported: Imported) -> None:
        self.nodes: dict[Node, Node] = {}
        self.values: dict[Value, Value] = {}
        self.function = replace(imported.function, body=self._block(imported.function.body))

    def _block(self, block: Block) -> Block:
        copy = Block([Value(x.type) for x in block.params])
        self.values.update(zip(block.params, copy.params))
        copy.nodes = list(map(self._node, block.nodes))
        copy.use([self.values.get(x, x) for x in block.results])
        return copy

    def _node(self, node: Node) -> Node:
        regions = node.regions if node.op is control.FUSED else list(map(self._block, node.regions))
        operands, types = [self.values.get(x, x) for x in node.operands], node.results
        copy = Node(node.op, operands, node.attrs, [x.type for x in types], regions, node.origins)
        self.values.update(zip(node.results, copy.results))
        self.nodes[node] = copy
        return copy

    def start_each_turn(self, loop: Node, node: Node) -> None:
        self.nodes[loop].regions[0].nodes.insert(0, node)


class Calls:
    """What runs of a tapped program have done."""

    def __init__(self, function: Function, sites: Sequence[Site]) -> None:
        nodes = (node for block in function.body.blocks() for node in block.nodes)
        self.loops = [node for node in nodes if node.op is control.LOOP]
        self.energies: dict[Site, Array] = {}  # Of the channels of its product.
        self.operator = numpy_op(_DOMAIN, _TAP)(self._note)
        self._sites, self._tapped = sites, [*(site.node for site in sites), *self.loops]
        self._seen: dict[Node, Counter[tuple[int, ...]]] = defaultdict(Counter)

    def of(self, site: Site) -> Counter[tuple[int, ...]]:
        """How often it was called with each set of values of its symbols."""
        return self._seen[site.node]

    def most_trips(self, loop: Node) -> int:
        return max((counter + 1 for (counter,) in self._seen[loop]), default=0)

    def clear(self) -> None:
        self._seen.clear()

    def _note(self, values: Array, activations: Array | None = None, *, tap: int) -> tuple[()]:
        self._seen[self._tapped[tap]][tuple(values.tolist())] += 1
        if activations is not None and (channels := channels_of((site := self._sites[tap]).kernel)):
            self.energies[site] = self.energies.get(site, 0) + energy_shares(activations, channels)
        return ()

    def tapped(self, imported: Imported, *, energies: bool) -> Imported:
        copy, numbers = Copy(imported), {node: k for k, node in enumerate(self._tapped)}

        def tap(node: Node, values: Sequence[Size], *tensors: Value) -> Node:
            held = np.array(values, object if values else np.int64)
            attrs = {"name": self.operator.name, "config": json.dumps({"tap": numbers[node]})}
            operands = [Value(Type(I64, held.shape), data=held), *tensors]
            return Node(control.HOST, [copy.values.get(x, x) for x in operands], attrs, [])

        def tap_of(site: Site) -> Node:
            rows = activations_of(site.kernel) if energies else None
            symbols = [symbol.size for symbol in site.kernel.outer_symbols]
            return tap(site.node, symbols, *([] if rows is None else [rows]))

        before = {copy.nodes[site.node]: [tap_of(site)] for site in self._sites}
        for block in copy.function.body.blocks():
            block.nodes = [new for old in block.nodes for new in (*before.get(old, ()), old)]
        for loop in self.loops:
            copy.start_each_turn(loop, tap(loop, [loop.attrs["counter"]]))
        return replace(imported, function=copy.function)


def _selector_name(number: int) -> str:
    return f"{_DOMAIN}::form{number}"


def selector_feeds(forms: Sequence[Form]) -> dict[str, Any]:
    """The further inputs of a selecting program, which give each group its form."""
    return {
        _selector_name(number): np.array(_FORMS.index(form), np.int64)
        for number, form in enumerate(forms)
    }


def selecting(
    imported: Imported, groups: Sequence[Mapping[Site, Mapping[Form, Form]]], calls: Calls
) -> Imported:
    """Each site becomes a branch on an input of its group's. It maps that form to its own."""
    copy, ports = Copy(imported), list(imported.inputs)
    body = copy.function.body
    for loop in calls.loops:
        copy.start_each_turn(loop, _bound(loop, calls.most_trips(loop)))
    for number, group in enumerate(groups):
        scalar, selector = Value(Type(I64, ())), copy.function.fresh_symbol()
        body.params += (scalar,)
        body.nodes.insert(0, Node(control.BIND_DIM, [scalar], {"defines": (selector,)}, []))
        ports.append(Port(name=_selector_name(number), dtype=I64.name, rank=0))
        for site in filter(calls.of, group):
            node = copy.nodes[site.node]
            chosen = copy_in_form(node, Form.FLOAT32)
            for asked, own in group[site].items():
                condition = {"condition": sizes.equal(selector, _FORMS.index(asked))}
                arms = _arm(copy_in_form(node, own, site.scales)), _arm(chosen)
                chosen = Node(control.IF, [], condition, [x.type for x in node.results], arms)
            node.op, node.attrs, node.regions = chosen.op, chosen.attrs, chosen.regions
            node.use(chosen.operands)
    return replace(imported, function=copy.function, inputs=ports)


def _arm(node: Node) -> Block:
    block = Block()
    block.nodes.append(node)
    block.use(node.results)
    return block


def _bound(loop: Node, trips: int) -> Node:
    """A loop that waits for its values to settle may never end in a cheaper form."""
    within = sizes.less(loop.attrs["counter"], 2 * trips + _SPARE_TRIPS)
    attrs = {"condition": within, "message": "the loop no longer ends", "values": (0, 0)}
    return Node(control.CHECK, [], attrs, [])

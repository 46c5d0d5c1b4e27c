"""Temporary changes to a program: one reports sizes, and one lets a run choose the forms."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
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

from .sites import Site, copy_in_form

_DOMAIN, _TAP = "onnxkiln", "sizes"
_FORMS = list(Form)
_SPARE_TRIPS = 16


class Calls:
    """What runs of a tapped program have done."""

    def __init__(self, function: Function, sites: Sequence[Site]) -> None:
        self.loops = [
            node
            for block in function.body.blocks()
            for node in block.nodes
            if node.op is control.LOOP
        ]
        self._tapped: list[Node] = [*(site.node for site in sites), *self.loops]
        self._sites = sites
        self._seen: dict[Node, Counter[tuple[int, ...]]] = defaultdict(Counter)
        self.operator = numpy_op(_DOMAIN, _TAP)(self._note)

    def of(self, site: Site) -> Counter[tuple[int, ...]]:
        """How often it was called with each set of values of its symbols."""
        return self._seen[site.node]

    def most_trips(self, loop: Node) -> int:
        return max((counter + 1 for (counter,) in self._seen[loop]), default=0)

    def clear(self) -> None:
        self._seen.clear()

    def _note(self, values: Array, *, tap: int) -> tuple[()]:
        self._seen[self._tapped[tap]][tuple(values.tolist())] += 1
        return ()

    @contextmanager
    def tapping(self, function: Function) -> Iterator[None]:
        numbers = {node: number for number, node in enumerate(self._tapped)}

        def tap(node: Node, values: Sequence[Size]) -> Node:
            held = np.array(values, object if values else np.int64)
            attrs = {"name": self.operator.name, "config": json.dumps({"tap": numbers[node]})}
            return Node(control.HOST, [Value(Type(I64, held.shape), data=held)], attrs, [])

        before = {
            site.node: [tap(site.node, [symbol.size for symbol in site.kernel.outer_symbols])]
            for site in self._sites
        }
        with _restoring(function):
            for block in function.body.blocks():
                block.nodes = [new for old in block.nodes for new in (*before.get(old, ()), old)]
            for loop in self.loops:
                loop.regions[0].nodes.insert(0, tap(loop, [loop.attrs["counter"]]))
            yield


@contextmanager
def _restoring(function: Function) -> Iterator[None]:
    """Puts back the nodes of each block, and the function's parameters."""
    params, lists = function.body.params, {b: list(b.nodes) for b in function.body.blocks()}
    try:
        yield
    finally:
        function.body.params = params
        for block, nodes in lists.items():
            block.nodes = nodes


def _selector_name(number: int) -> str:
    return f"{_DOMAIN}::form{number}"


def selector_feeds(forms: Sequence[Form]) -> dict[str, Any]:
    """The further inputs of a selecting program, which give each group its form."""
    return {
        _selector_name(number): np.array(_FORMS.index(form), np.int64)
        for number, form in enumerate(forms)
    }


@contextmanager
def selecting(
    imported: Imported, groups: Sequence[Mapping[Site, Sequence[Form]]], calls: Calls
) -> Iterator[Imported]:
    """Each site becomes a branch among float32 and its forms, on an input of its group's."""
    function, ports = imported.function, list(imported.inputs)
    saved = [(s.node, vars(s.node).copy()) for group in groups for s in group]
    copies: list[Node] = []

    def arm(node: Node) -> Block:
        block = Block()
        block.nodes.append(node)
        block.use(node.results)
        copies.append(node)
        return block

    def branch(node: Node, forms: Sequence[Form], selector: Size) -> Node:
        if not forms:
            return copy_in_form(node, Form.FLOAT32)
        arms = arm(copy_in_form(node, forms[0])), arm(branch(node, forms[1:], selector))
        attrs = {"condition": sizes.equal(selector, _FORMS.index(forms[0]))}
        return Node(control.IF, [], attrs, [x.type for x in node.results], arms)

    with _restoring(function):
        for loop in calls.loops:
            loop.regions[0].nodes.insert(0, _bound(loop, calls.most_trips(loop)))
        for number, group in enumerate(groups):
            scalar, selector = Value(Type(I64, ())), sizes.symbol(f"form{number}")
            function.body.params += (scalar,)
            ports.append(Port(name=_selector_name(number), dtype=I64.name, rank=0))
            binding = Node(control.BIND_DIM, [scalar], {"defines": (selector,)}, [])
            function.body.nodes.insert(0, binding)
            for site, forms in group.items():
                node, chosen = site.node, branch(site.node, forms, selector)
                node.op, node.attrs, node.regions = chosen.op, chosen.attrs, chosen.regions
                node.operands = chosen.operands
        try:
            yield replace(imported, inputs=ports)
        finally:
            for copy in copies:
                copy.use(())
            for node, fields in saved:
                vars(node).update(fields)


def _bound(loop: Node, trips: int) -> Node:
    """A loop that waits for its values to settle may never end in a cheaper form."""
    within = sizes.less(loop.attrs["counter"], 2 * trips + _SPARE_TRIPS)
    attrs = {"condition": within, "message": "the loop no longer ends", "values": (0, 0)}
    return Node(control.CHECK, [], attrs, [])

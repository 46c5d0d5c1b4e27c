"""Follows a difference into an If, a Loop or a Scan.

The subgraph becomes a main graph. It runs a turn at a time, on the values that the reference has.
"""

from collections.abc import Generator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from onnxkiln.frontend.reading.graphs import SourceNode
from onnxkiln.tools.verify.search import Search
from onnxkiln_runtime import OnnxKilnError

# Gives each turn's inputs, and is sent its outputs.
Turns = Generator[Sequence[Any], Sequence[Any], None]


class Inside(NamedTuple):
    search: Search
    wrong: str  # An output of the subgraph.
    place: str


def look_inside(search: Search, node: SourceNode) -> Inside | None:
    """None if the node has no subgraph, or if its subgraph is right when it runs alone."""
    is_batched = (node.op_type, node.opset) == ("Scan", 8)
    if node.domain or node.op_type not in _TURNS or is_batched:
        return None
    try:
        operands = search.reference_values([name for name in node.inputs if name])
        if not all(isinstance(value, np.ndarray) for value in operands.values()):
            return None
        return _first_wrong_turn(search, node, [operands.get(x) for x in node.inputs])
    except OnnxKilnError:  # Not every subgraph is a model that both engines take.
        return None


def _first_wrong_turn(search: Search, node: SourceNode, operands: Sequence[Any]) -> Inside | None:
    attribute = "body"
    if node.op_type == "If":
        attribute = "then_branch" if operands[0].item() else "else_branch"
    body = node.attributes[attribute].value
    turns = _TURNS[node.op_type](node, operands)
    shapes: dict[str, list[int | None]] = {}
    expected: Any = None
    turn = 0
    while True:
        try:
            values = dict(zip(body.inputs, turns.send(expected)))
        except StopIteration:
            return None
        # A size is fixed, as the compiler found it in the loop, until a turn changes it.
        common = {
            name: [
                old if old == new else None for old, new in zip(shapes.get(name, x.shape), x.shape)
            ]
            for name, x in values.items()
        }
        feeds = search.feeds | values
        if not turn or common != shapes:
            shapes = common
            opened = search.whole.opened(node, attribute, values, shapes)
            outputs = list(dict.fromkeys(body.outputs))
            taken = opened.save_part(search.scratch, outputs, feeds)
            run = search.compare(search.scratch)
        results, wrong = run({name: feeds[name] for name in taken})
        if made := [outputs[place] for place in wrong if outputs[place] in opened.makers]:
            place = attribute if node.op_type == "If" else f"turn {turn}"
            return Inside(replace(search, whole=opened, feeds=feeds), made[0], f"{place} of {node}")
        expected = [results[outputs.index(name)] for name in body.outputs]
        turn += 1


def _if_turns(node: SourceNode, operands: Sequence[Any]) -> Turns:
    yield []


def _loop_turns(node: SourceNode, operands: Sequence[Any]) -> Turns:
    trips, proceed = [*operands, None, None][:2]
    carried = operands[2:]
    counter_rank, flag_rank = node.attributes["body"].value.input_ranks[:2]
    for turn in count() if trips is None else range(trips.item()):
        if proceed is not None and not proceed.item():
            return
        counter, flag = np.full([1] * counter_rank, turn, np.int64), np.full([1] * flag_rank, True)
        proceed, *results = yield [counter, flag, *carried]
        carried = results[: len(carried)]


def _scan_turns(node: SourceNode, operands: Sequence[Any]) -> Turns:
    settings = {name: attribute.value for name, attribute in node.attributes.items()}
    states, series = (
        operands[: -settings["num_scan_inputs"]],
        operands[-settings["num_scan_inputs"] :],
    )
    axes = settings.get("scan_input_axes") or [0] * len(series)
    backwards = settings.get("scan_input_directions") or [0] * len(series)
    series = [
        np.moveaxis(x, axis, 0)[:: -1 if back else 1]
        for x, axis, back in zip(series, axes, backwards)
    ]
    for elements in zip(*series):
        results = yield [*states, *map(np.array, elements)]
        states = results[: len(states)]


_TURNS = {"If": _if_turns, "Loop": _loop_turns, "Scan": _scan_turns}

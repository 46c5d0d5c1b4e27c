"""Branches and loops over any items, on top of the IR's, which take tensors of fixed ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from onnxkiln_passes.ir import control
from onnxkiln_passes.ir.builder import current, trace
from onnxkiln_passes.ir.errors import IRError, require
from onnxkiln_passes.ir.graph import Block, Value
from onnxkiln_passes.ir.sizes import Size
from onnxkiln_runtime.errors import Unsupported

from .containers import Form, Item, common_form, flatten, form_of, unflatten

Items: TypeAlias = Sequence[Item]
Rest: TypeAlias = Callable[[Items], Items]  # Builds whatever follows some results.
Arm: TypeAlias = Callable[[Rest], Items]  # Builds its results and passes them on.


@dataclass(frozen=True)
class Choice:
    """A converter's results, where their ranks may depend on a condition.

    If they do, the rest of the graph is built once in each arm.
    """

    condition: Size
    then: Arm
    otherwise: Arm

    def arm(self, rest: Rest) -> Items:
        return branch(self.condition, lambda: self.then(rest), lambda: self.otherwise(rest))


class RanksDiffer(Exception):
    def __init__(self, positions: Sequence[int]) -> None:
        self.positions = positions


class Traced:
    """Nodes that are built but not yet placed, and the items that they make."""

    def __init__(self, build: Callable[[], Items]) -> None:
        def body() -> list[Value]:
            self.items = build()
            return []

        self.block = trace(body)

    def inline(self) -> Items:
        current().nodes.extend(self.block.nodes)
        return self.items

    def as_block(self, forms: Sequence[Form]) -> Block:
        return trace(lambda: flatten(self.inline(), forms))


def common_forms(first: Sequence[Form], second: Sequence[Form]) -> list[Form]:
    require(len(first) == len(second), f"{len(first)} values meet {len(second)}")
    forms = list(map(common_form, first, second))
    if None in forms:
        raise RanksDiffer([k for k, form in enumerate(forms) if form is None])
    return list(filter(None, forms))


def join(condition: Size, then: Traced, otherwise: Traced) -> tuple[list[Form], Sequence[Value]]:
    """The forms and tensors of one side's items."""
    try:
        forms = common_forms(*([*map(form_of, side.items)] for side in (then, otherwise)))
    except (RanksDiffer, IRError):
        then.block.unlink()
        otherwise.block.unlink()
        raise
    return forms, control.branch(condition, then.as_block(forms), otherwise.as_block(forms))


def branch(condition: Size, then: Callable[[], Items], otherwise: Callable[[], Items]) -> Items:
    """A side that cannot be typed is an error only for a run that takes it."""
    if isinstance(condition, int):
        return Traced(then if condition else otherwise).inline()
    try:
        first = Traced(then)
    except IRError as error:
        control.check(1 - condition, str(error))
        return Traced(otherwise).inline()
    try:
        second = Traced(otherwise)
    except IRError as error:
        control.check(condition, str(error))
        return first.inline()
    except RanksDiffer:
        first.block.unlink()
        raise
    return unflatten(*join(condition, first, second))


class Step(NamedTuple):
    carried: Items
    stacked: Sequence[Value] = ()
    proceed: Size = 1


class _Widened(Exception):
    """An iteration gave back a more general form than it was given."""


def loop(trips: Size, initial: Items, body: Callable[..., Step]) -> list[Item]:
    """As `control.loop`."""
    forms = list(map(form_of, initial))

    def iterate(counter: Size, *tensors: Value) -> control.Iteration:
        step = body(counter, *unflatten(forms, tensors))
        try:
            wider = common_forms(forms, list(map(form_of, step.carried)))
        except RanksDiffer as error:
            raise Unsupported(f"carried value {error.positions[0]} changes its rank") from None
        if wider != forms:
            forms[:] = wider
            raise _Widened
        return control.Iteration(flatten(step.carried, forms), step.stacked, step.proceed)

    while True:
        start = flatten(initial, forms)
        try:
            results = control.loop(trips, start, iterate)
        except _Widened:
            continue
        return [*unflatten(forms, results), *results[len(start) :]]

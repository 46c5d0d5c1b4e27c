"""Branches over any items, on top of the IR's, which take tensors of fixed ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias, TypeVar

from onnxkiln_passes.analysis.constants import identity_of
from onnxkiln_passes.ir import control, sizes
from onnxkiln_passes.ir.builder import current, extending, trace
from onnxkiln_passes.ir.errors import IRError, require
from onnxkiln_passes.ir.graph import Block, Value
from onnxkiln_passes.ir.sizes import Size

from ..values.containers import Item, common_form, flatten, form_of, unflatten
from ..values.unranked import Outline, Outlines, Tensor, Unranked
from .blame import fail_runs

Items: TypeAlias = Sequence[Item]
Results: TypeAlias = "Items | Choice"

_HOLDS = "holds"  # Among the builder's readings, marks a condition whose outcome is known.


@dataclass(frozen=True)
class Choice:
    """Results that depend on the run: a way to build them under each of some conditions.

    Exactly one condition holds. An arm that cannot be typed fails only the runs that take it.
    """

    arms: Mapping[Size, Callable[[], Results]]


def either(
    condition: Size, then: Callable[[], Results], otherwise: Callable[[], Results]
) -> Choice:
    return Choice({condition: then, 1 - condition: otherwise})


def by_size(size: Size, choices: range, what: str, build: Callable[[int], Results]) -> Choice:
    """`build(size)`, for a size that must be known when compiling."""
    ends = sizes.less_equal(choices.start, size), sizes.less(size, choices.stop)
    message = f"{what} is {{0}}, but must be from {choices.start} to {choices.stop - 1}"
    control.check(sizes.all_of(ends), message, size)
    return Choice({sizes.equal(size, k): partial(build, k) for k in choices})


def by_rank(x: Tensor, build: Callable[[Value], Results]) -> Results:
    if not isinstance(x, Unranked):
        return build(x)

    def ranked(outline: Outline) -> Results:
        return build(x.ranked(outline))

    return by_outline(x.rank, x.outlines, ranked)


def by_outline(rank: Size, outlines: Outlines, build: Callable[[Outline], Results]) -> Choice:
    return Choice({sizes.equal(rank, len(each)): partial(build, each) for each in outlines})


def settled(results: Results) -> Results:
    """The results, without the arms that the branches around this point rule out."""
    while isinstance(results, Choice):
        readings = current().readings
        known = {case: readings.get((_HOLDS, case), case) for case in results.arms}
        left = [case for case in known if known[case] == 1] or [c for c in known if known[c] != 0]
        require(left, "no run can get here")
        if len(left) > 1:
            return Choice({case: results.arms[case] for case in left})
        results = results.arms[left[0]]()
    return results


class Arm:
    """Nodes for the runs in which a condition holds. They are built, but not yet placed."""

    def __init__(self, condition: Size, cases: Iterable[Size] = ()) -> None:
        self.condition, self.block = condition, Block()
        self.items: Items = ()
        self._readings = current().readings.new_child()
        for case in cases:
            self._readings[_HOLDS, case] = int(case == condition)

    def resumed(self) -> AbstractContextManager[None]:
        return extending(self.block, self._readings)

    def build(self, build: Callable[[], Items]) -> Arm:
        with self.resumed():
            self.items = build()
        return self

    def inline(self) -> Items:
        current().nodes.extend(self.block.nodes)
        current().readings.update(self._readings.maps[0])
        return self.items


_A = TypeVar("_A", bound=Arm)


def surviving(arms: Sequence[_A], extend: Callable[[_A], object]) -> list[_A]:
    """Extends each arm. One that cannot be typed becomes a check that no run takes it."""
    failed: dict[_A, IRError] = {}
    for arm in arms:
        try:
            with arm.resumed():
                extend(arm)
        except IRError as error:
            failed[arm] = error
    if len(failed) == len(arms):
        raise failed[arms[-1]]
    for arm, failure in failed.items():
        fail_runs(arm.condition, failure)
        current().readings[_HOLDS, arm.condition] = 0
    return [arm for arm in arms if arm not in failed]


def is_shared(column: Items) -> bool:
    """Whether every arm gives the very same item."""
    constants = [x for x in column if isinstance(x, Value) and x.data is not None]
    if len(constants) == len(column):
        return len(set(map(identity_of, constants))) == 1
    return all(x is column[0] for x in column)


def join(arms: Sequence[Arm]) -> Items:
    """The items of whichever arm a run takes. Tensors that differ in rank become unranked."""
    if len(arms) == 1:
        return arms[0].inline()
    hidden = control.defined_by([node for arm in arms for node in arm.block.nodes])
    try:
        require(len({len(arm.items) for arm in arms}) == 1, "the branches differ in their outputs")
        columns = list(zip(*(arm.items for arm in arms)))
        varying = [k for k, column in enumerate(columns) if not is_shared(column)]
        forms = [common_form(list(map(form_of, columns[k])), hidden) for k in varying]
    except IRError:
        for arm in arms:
            arm.block.unlink()
        raise

    def first_of(arm: Arm, *others: Arm) -> Sequence[Value]:
        if not others:
            items = arm.inline()
            return flatten([items[k] for k in varying], forms)
        sides = trace(partial(first_of, arm)), trace(partial(first_of, *others))
        return control.branch(arm.condition, *sides)

    joined = dict(zip(varying, unflatten(forms, iter(first_of(*arms)))))
    return [joined.get(k, column[0]) for k, column in enumerate(columns)]


def choose(results: Results) -> Items:
    """The results, with the arms of any choice joined at once."""
    choice = settled(results)
    if not isinstance(choice, Choice):
        return choice
    arms = [Arm(case, choice.arms) for case in choice.arms]
    return join(
        surviving(arms, lambda arm: arm.build(lambda: choose(choice.arms[arm.condition]())))
    )

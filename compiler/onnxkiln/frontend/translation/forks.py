"""Builds the nodes after a choice once in each of its arms, for as long as ranks differ there.

Only the nodes that read a fork's values go into it. It rejoins once the values that are still
needed agree in rank. If it must rejoin sooner, those that do not become unranked, and a node that
reads one forks on its rank again. So the program's size stays linear in the number of choices.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Size

from ..control import flow
from ..control.blame import blaming
from ..control.flow import Choice, Items, Results
from ..reading.graphs import SourceNode
from ..values.containers import Item

Values: TypeAlias = ChainMap[str, Item | None]
Needed: TypeAlias = Callable[[str], bool]

_MOST_COPIES = 16  # Of one node. A fork with more paths through it rejoins.


@dataclass(frozen=True)
class Task:
    node: SourceNode
    blamed: SourceNode  # The node that errors name.
    convert: Callable[[Values], Results]
    needed_later: Needed


class _Arm(flow.Arm):
    def __init__(self, condition: Size, cases: Iterable[Size], values: Values) -> None:
        super().__init__(condition, cases)
        self.walk = Walk(values.new_child())


@dataclass(eq=False)
class _Fork:
    arms: list[_Arm]
    names: dict[str, None] = field(default_factory=dict)  # Of the values in it, while needed.
    ranks_differed: bool = False

    @property
    def paths(self) -> int:
        return sum(sum(fork.paths for fork in arm.walk.forks) or 1 for arm in self.arms)

    def stays_open(self) -> bool:
        if self.paths > _MOST_COPIES:
            return False
        if any(arm.walk.forks for arm in self.arms):
            return True
        found = ([arm.walk.values[name] for arm in self.arms] for name in self.names)
        tensors = ([x for x in column if isinstance(x, Value)] for column in found)
        columns = [column for column in tensors if len(column) == len(self.arms)]
        if any(map(_ranks_differ, columns)):
            self.ranks_differed = True
            return True
        # Numbers that were worked out from the ranks usually decide a later `If`.
        return self.ranks_differed and any(
            any(map(_is_known_integer, column)) and not flow.is_shared(column) for column in columns
        )


def _is_known_integer(x: Value) -> bool:
    return x.data is not None and not x.dtype.is_float


def _ranks_differ(column: list[Value]) -> bool:
    """Shapes of different lengths count too."""
    shapes = all(map(_is_known_integer, column))
    return len({x.shape if shapes else x.rank for x in column}) > 1


class Walk:
    """The nodes of one graph that have been built into one block so far."""

    def __init__(self, values: Values) -> None:
        self.values = values
        self.forks: list[_Fork] = []  # Each is placed in the block when it rejoins.

    def add(self, task: Task) -> None:
        reads = task.node.reads if self.forks else set()
        entered = [fork for fork in self.forks if not reads.isdisjoint(fork.names)]
        for fork in entered[:-1]:
            self._rejoin(fork)
        if entered:
            self._extend(entered[-1], task, lambda arm: arm.walk.add(task))
        else:
            self._place(task, lambda: task.convert(self.values))

    def finish(self) -> None:
        while self.forks:
            self._rejoin(self.forks[0])

    def discard(self) -> None:
        """After an error, the nodes that were never placed must stop using values."""
        for fork in self.forks:
            for arm in fork.arms:
                arm.block.unlink()
                arm.walk.discard()

    def _place(self, task: Task, build: Callable[[], Results]) -> None:
        with blaming(task.blamed):
            results = flow.settled(build())
        if not isinstance(results, Choice):
            self.values.update(_named(task.node, results))
            return
        cases = results.arms
        alike = (f for f in self.forks if {arm.condition for arm in f.arms} == cases.keys())
        if (fork := next(alike, None)) is None:
            fork = _Fork([_Arm(case, cases, self.values) for case in cases])
            self.forks.append(fork)
        self._extend(fork, task, lambda arm: arm.walk._place(task, cases[arm.condition]))

    def _extend(self, fork: _Fork, task: Task, extend: Callable[[_Arm], None]) -> None:
        self._keep_surviving(fork, extend)
        fork.names = dict.fromkeys(filter(task.needed_later, (*fork.names, *task.node.outputs)))
        if len(fork.arms) == 1:
            (arm,) = fork.arms
            arm.inline()
            self.forks.remove(fork)
            self.forks += arm.walk.forks
            self.values.update(arm.walk.values.maps[0])
        elif not fork.stays_open():
            self._rejoin(fork)

    def _keep_surviving(self, fork: _Fork, extend: Callable[[_Arm], None]) -> None:
        before, fork.arms = fork.arms, flow.surviving(fork.arms, extend)
        for arm in before:
            if arm not in fork.arms:
                arm.walk.discard()

    def _rejoin(self, fork: _Fork) -> None:
        def finish(arm: _Arm) -> None:
            arm.walk.finish()
            arm.items = [arm.walk.values[name] for name in fork.names]  # type: ignore[misc]

        self._keep_surviving(fork, finish)
        self.forks.remove(fork)
        self.values.update(zip(fork.names, flow.join(fork.arms)))


def _named(node: SourceNode, results: Items) -> dict[str, Item]:
    require(not any(node.outputs[len(results) :]), f"it has only {len(results)} outputs")
    return dict(zip(node.outputs, results))

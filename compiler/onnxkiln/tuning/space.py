"""A kernel's settings. Some knobs appear only under others' values, so it is found by walking."""

from __future__ import annotations

import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxkiln.codegen.plan import KernelPlan
from onnxkiln.records.file import Setting
from onnxkiln_runtime.errors import OnnxKilnError

_DRAWS = 40  # Without a new setting, after which a walk gives up.


def key_of(knobs: Setting) -> Hashable:
    return frozenset(knobs.items())


@dataclass(frozen=True, eq=False)
class Point:
    knobs: Setting  # Every knob whose value is one of its choices. A default may be none of them.
    plan: KernelPlan

    @property
    def key(self) -> Hashable:
        return key_of(self.knobs)


class Space:
    def __init__(self, default: KernelPlan, plan: Callable[[Setting], KernelPlan | None]) -> None:
        self.default, self._plan = _point(default), plan
        self.points = {self.default.key: self.default}  # Those found so far.
        self._asked: dict[Hashable, Point | None] = {}

    def resolve(self, knobs: Setting) -> Point | None:
        """What the schedule makes of these values, if anything."""
        if (key := key_of(knobs)) not in self._asked:
            try:
                plan = self._plan(knobs)
            except OnnxKilnError:
                plan = None
            point = _point(plan) if plan else None
            self._asked[key] = point and self.points.setdefault(point.key, point)
        return self._asked[key]

    def changes(self, knobs: Setting) -> Setting:
        """Those that differ from the default's."""
        return {name: x for name, x in knobs.items() if self.default.knobs.get(name) != x}

    def step_from(self, origin: Point, changes: int, rng: random.Random) -> Point | None:
        """A new point that has up to `changes` knobs drawn afresh."""
        table: Mapping[str, tuple[object, Sequence[Any]]] = origin.plan.knobs
        for _ in range(_DRAWS):
            names = rng.sample(list(table), min(changes, len(table)))
            known = len(self.points)
            point = self.resolve({**origin.knobs, **{n: rng.choice(table[n][1]) for n in names}})
            if len(self.points) > known:
                return point
        return None

    def anywhere(self, rng: random.Random) -> Point | None:
        """A new point, or None if there seem to be no more."""
        for _ in range(3):
            origin = rng.choice(list(self.points.values()))
            if point := self.step_from(origin, len(origin.plan.knobs), rng):
                return point
        return None


def _point(plan: KernelPlan) -> Point:
    knobs = {name: value for name, (value, choices) in plan.knobs.items() if value in choices}
    return Point(knobs, plan)

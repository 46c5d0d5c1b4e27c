"""Chooses the forms that gain most within a budget, checks the whole, and backs off."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from onnxkiln.codegen.forms import Form
from onnxkiln_passes.ir.dtypes import Array

from .effects import Choice, Load, measure_loads
from .groups import Group

MOST_CHECKS = 5
_SCATTER = 1.5  # How much an error varies between inputs, if it is that of a single number.
_BACK_OFF = 0.8  # Of the load, once more for each check that has failed.


def search(
    groups: Sequence[Group],
    errors_of: Callable[[Choice], Array],
    counts: Array,
    budget: float,
    runs: int,
    samples: int = 1,
) -> tuple[Choice, float]:
    """A choice, and the largest error that it was measured to make."""
    aims = budget / (1 + _SCATTER / np.sqrt(counts * samples))

    def load_of(choice: Choice) -> Load:
        return np.asarray(np.square(errors_of(choice) / aims))

    loads = measure_loads(groups, load_of, counts, budget, runs - MOST_CHECKS)
    room = 1.0
    for failures in range(MOST_CHECKS):
        if not (choice := best_within(room, loads)):
            break
        if (error := float(errors_of(choice).max())) <= budget:
            return choice, error
        expected = np.sum([loads[pair] for pair in choice.items()], 0).max()
        excess = (error / budget) ** 2 if np.isfinite(error) else 2 << failures
        room = expected / excess * _BACK_OFF ** (failures + 1)
    return {}, 0.0


def best_within(room: float, loads: Mapping[tuple[Group, Form], Load]) -> Choice:
    """Greedily: each step is the one that gains most for the load that it adds."""
    pairs = [pair for pair, load in loads.items() if load.max() <= room]
    if not pairs:
        return {}
    owners = np.array([id(group) for group, _ in pairs])
    # What each pair would add to the choice so far.
    gains = np.array([group.gains[form] for group, form in pairs])
    added = np.array([loads[pair] for pair in pairs])
    used, choice = np.zeros(added.shape[1]), {}
    while (possible := (gains > 0) & ((used + added).max(axis=1) <= room)).any():
        prices = np.maximum(added.max(axis=1), np.finfo(np.float32).tiny)
        best = int(np.argmax(np.where(possible, gains / prices, 0)))
        group, form = pairs[best]
        choice[group] = form
        used = used + added[best]
        rivals = owners == owners[best]
        gains[rivals] -= gains[best]
        added[rivals] -= added[best].copy()
    return choice

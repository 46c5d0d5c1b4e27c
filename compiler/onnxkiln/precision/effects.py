"""Measures what each group's forms do to the outputs, in a limited number of runs.

Independent errors add in squares. So all the groups that have a form are measured at once, and a
bundle is then halved wherever a finer answer could most change the choice.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from onnxkiln.codegen.forms import Form
from onnxkiln_passes.ir.dtypes import Array

from .groups import NOMINAL_ERRORS, Group

Choice = Mapping[Group, Form]
# For each output of each sample, a squared error as a share of the squared budget.
Load = Array

_MANY = 256  # An error that is averaged over this many numbers is a steady one.
_PRIOR_COUNT = 6  # How many numbers the even share of a bundle's load counts for.
# A changed label, or this many times a form's own error, points to a few culprits in a bundle.
_AMPLIFIED, _CULPRITS_LOAD = 10, 4.0
_MOST_LUCK = 300  # By what factor the load of one number may be too small by chance.
_LEAST_PRIORITY = 1e-3
# What is assumed to reach the outputs of a form's own error: at least, and where none was seen.
_LEAST_SENSITIVITY, _UNSEEN_SENSITIVITY = 0.02, 1


@dataclass(eq=False)
class _Bundle:
    form: Form
    groups: Sequence[Group]
    load: Load

    def priority(self, total_gain: float, budget: float) -> float:
        """A bundle that plainly fits, or plainly does not, gains little from being halved."""
        gain = sum(group.gains[self.form] for group in self.groups) / total_gain
        usual = len(self.groups) * (NOMINAL_ERRORS[self.form] / budget) ** 2
        if (load := float(self.load.max())) > _AMPLIFIED**2 * usual:
            load = min(load, _CULPRITS_LOAD)
        return load if load <= gain else gain * math.sqrt(gain / load)


def measure_loads(
    groups: Sequence[Group],
    load_of: Callable[[Choice], Load],
    counts: Array,
    budget: float,
    runs: int,
) -> dict[tuple[Group, Form], Load]:
    """`counts` tells how many numbers each output's error is averaged over."""
    families = {group.family: None for group in groups}
    ordered = [group for family in families for group in groups if group.family == family]
    is_steady = counts.min() >= _MANY
    trust, luck = 1 / (1 + _PRIOR_COUNT / counts), 1 + _MOST_LUCK / counts

    def measured(form: Form, members: Sequence[Group]) -> _Bundle:
        nonlocal runs
        runs -= 1
        return _Bundle(form, members, load_of(dict.fromkeys(members, form)))

    def halves(whole: _Bundle) -> list[_Bundle]:
        cut = _middle(whole.groups)
        first, others = measured(whole.form, whole.groups[:cut]), whole.groups[cut:]
        if not np.isfinite(whole.load).all():
            return [first, measured(whole.form, others)]
        if is_steady and first.load.max() < 0.7 * whole.load.max():
            rest = np.maximum(whole.load - first.load, 0.1 * whole.load)
            return [first, _Bundle(whole.form, others, rest)]
        parts = [first, measured(whole.form, others)]
        # Of a few numbers, an error may be small by chance, and the choice would seek those out.
        for part in parts:
            even = whole.load * len(part.groups) / len(whole.groups)
            part.load = trust * part.load + (1 - trust) * np.minimum(even, luck * part.load)
        return parts

    offers = {form: [group for group in ordered if form in group.gains] for form in NOMINAL_ERRORS}
    bundles = [measured(form, members) for form, members in offers.items() if members]
    total_gain = sum(max(group.gains.values()) for group in groups)
    everything_fits = is_steady and np.sum([bundle.load for bundle in bundles], 0).max() <= 1
    while runs >= 2 and not everything_fits:
        priorities = {b: b.priority(total_gain, budget) for b in bundles if len(b.groups) > 1}
        if max(priorities.values(), default=0) < _LEAST_PRIORITY:
            break
        bundles.remove(first := max(priorities, key=priorities.__getitem__))
        bundles += halves(first)
    return {
        (group, bundle.form): _floored(bundle.load / len(bundle.groups), bundle.form, budget)
        for bundle in bundles
        for group in bundle.groups
    }


def _middle(groups: Sequence[Group]) -> int:
    """Unlike layers are parted first."""
    borders = [k for k, (a, b) in enumerate(pairwise(groups), 1) if a.family != b.family]
    half = len(groups) // 2
    return min(borders, key=lambda border: abs(border - half), default=half)


def _floored(load: Load, form: Form, budget: float) -> Load:
    """Labels, zeros and saturated outputs hide errors that other inputs would show."""
    sensitivity = _LEAST_SENSITIVITY if load.any() else _UNSEEN_SENSITIVITY
    return np.maximum(load, (sensitivity * NOMINAL_ERRORS[form] / budget) ** 2)

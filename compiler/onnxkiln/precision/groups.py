"""The kernels that take a form together, and the forms that are worth trying for them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxkiln.codegen.forms import Form
from onnxkiln_passes.ir.dtypes import Array

from .costs import CostModel
from .outliers import LEAST_GAIN, Scales, channels_of, weight_scales
from .probes import Calls
from .sites import Planner, Site, multiplies, steps_of
from .uniform import nearest_plan

# The relative error of one product of normal numbers, from the most accurate form to the least.
NOMINAL_ERRORS = {
    Form.INT16: 1e-4,
    Form.FLOAT16_WEIGHTS: 2e-4,
    Form.TF32: 3e-4,
    Form.FLOAT16: 4e-4,
    Form.BFLOAT16: 2.4e-3,
    Form.INT8_WEIGHTS: 5e-3,
    Form.INT8: 1e-2,
    Form.INT4_WEIGHTS: 9e-2,
}
_MOST_DAMPING = 3  # A form is not tried if its own error is over this many budgets.
_FIRST_STEP, _NEXT_STEP = 0.02, 0.05  # Of its cost, which each less accurate form must save.
_LEAST_GAIN = 1e-4  # Of the model's cost.
_MOST_FORMS = 3  # Each takes time to compile.


@dataclass(eq=False)
class Group:
    """Kernels that read the same weights, or that are one layer in two versions of a model."""

    family: str  # Equal for like layers.
    # What each takes for each form of the group's, unless that is float32.
    forms: Mapping[Site, Mapping[Form, Form]]
    gains: Mapping[Form, float]  # As shares of the model's cost.


def plausible_forms(budget: float) -> list[Form]:
    cheaper = (form for form, error in NOMINAL_ERRORS.items() if error <= _MOST_DAMPING * budget)
    return [Form.FLOAT32, *cheaper]


def find_groups(
    sites: Sequence[Site], planner: Planner, calls: Calls, costs: CostModel, budget: float
) -> list[Group]:
    """A kernel that no sample has run cannot be measured, so it can only follow its group."""
    members: dict[Hashable, list[Site]] = defaultdict(list)
    for site in sites:
        members[_layer(site)].append(site)
    groups = []
    for layer in members.values():
        if not (called := [site for site in layer if calls.of(site)]):
            continue
        plans = {
            form: {site: nearest_plan(form, site, planner) for site in layer}
            for form in plausible_forms(budget)
            if any(planner.plan(site, form) for site in called)
        }
        if gains := _gains({form: costs.cost(each) for form, each in plans.items()}):
            forms = {
                site: {f: own for f in gains if (own := plans[f][site].form) is not Form.FLOAT32}
                for site in layer
            }
            groups.append(Group(called[0].kernel.text, forms, gains))
    return groups


def _layer(site: Site) -> Hashable:
    """Its largest weights, or else the model's node that it comes from."""
    weights = site.weights(site.plan) if multiplies(site.node) else site.kernel.arguments
    if arrays := [x.data for x in weights if x.data is not None]:
        largest = max(arrays, key=np.size)  # A tied table is a view of a product's weights.
        return largest.ctypes.data, largest.size
    anchor = next(filter(multiplies, steps_of(site.node)), site.node)
    return anchor.origins or site


def _gains(costs: Mapping[Form, float]) -> dict[Form, float]:
    """Of the forms that are cheaper than all the more accurate ones, which come first."""
    whole = least = costs[Form.FLOAT32]
    gains: dict[Form, float] = {}
    for form, cost in costs.items():
        step = _NEXT_STEP if gains else _FIRST_STEP
        if cost < least * (1 - step) and least - cost > _LEAST_GAIN:
            gains[form], least = whole - cost, cost
    spared = list(gains)[1 : max(1, len(gains) - _MOST_FORMS + 1)]
    return {form: gain for form, gain in gains.items() if form not in spared}


def move_outliers(groups: Sequence[Group], calls: Calls) -> None:
    """Like layers all get scales or all go without, so that they stay one kernel."""
    families: dict[str, dict[Group, tuple[Array, float]]] = defaultdict(dict)
    for group in groups:
        if seen := [calls.energies[site] for site in group.forms if site in calls.energies]:
            alike = [energies for energies in seen if energies.shape == seen[0].shape]
            families[group.family][group] = weight_scales(np.sum(alike, axis=0))
    for family in families.values():
        if max(gain for _, gain in family.values()) >= LEAST_GAIN:
            for group, (factors, _) in family.items():
                scales = Scales.of(factors)
                for site in group.forms:
                    site.scales = scales if channels_of(site.kernel) == len(factors) else None

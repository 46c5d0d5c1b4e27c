"""The kernels that take a form together, and the forms that are worth trying for them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from onnxkiln.codegen.emit.typical_sizes import guess
from onnxkiln.codegen.forms import Form

from .costs import CostModel
from .probes import Calls
from .sites import Planner, Site, multiplies, steps_of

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
_LEAST_STEP = 0.05  # Of its cost, which a less accurate form must save.
_LEAST_GAIN = 1e-4  # Of the model's cost.
_MOST_FORMS = 3  # Each takes time to compile.


@dataclass(eq=False)
class Group:
    """Kernels that read the same weights, or that are one layer in two versions of a model."""

    family: str  # Equal for like layers.
    forms: Mapping[Site, Sequence[Form]]  # Those that each of them has.
    gains: Mapping[Form, float]  # As shares of the model's cost.


def find_groups(
    sites: Sequence[Site], planner: Planner, calls: Calls, costs: CostModel, budget: float
) -> list[Group]:
    """A kernel that no sample has run cannot be measured, so it can only follow its group."""
    tried = [form for form, error in NOMINAL_ERRORS.items() if error <= _MOST_DAMPING * budget]
    members: dict[Hashable, list[Site]] = defaultdict(list)
    for site in sites:
        members[_layer(site)].append(site)
    groups = []
    for layer in members.values():
        if not (called := [site for site in layer if calls.of(site)]):
            continue
        plans = {
            form: {site: planner.plan(site, form) or site.plan for site in layer}
            for form in (Form.FLOAT32, *tried)
            if any(planner.plan(site, form) for site in called)
        }
        if gains := _gains({form: costs.cost(each) for form, each in plans.items()}):
            forms = {site: [f for f in gains if plans[f][site].form is f] for site in layer}
            groups.append(Group(called[0].kernel.text, forms, gains))
    return groups


def _layer(site: Site) -> Hashable:
    """Its largest weights, or else the model's node that it comes from."""
    is_product = multiplies(site.node)
    constants = (x for x in site.kernel.arguments if x.data is not None)
    weights = site.weights(site.plan) if is_product else constants
    if (largest := max(weights, key=lambda x: guess(x.count), default=None)) is not None:
        return largest, is_product  # A table that is also multiplied is stored twice anyway.
    anchor = next(filter(multiplies, steps_of(site.node)), site.node)
    return anchor.origins or site


def _gains(costs: Mapping[Form, float]) -> dict[Form, float]:
    """Of the forms that are cheaper than all the more accurate ones, which come first."""
    whole = least = costs[Form.FLOAT32]
    gains = {}
    for form, cost in costs.items():
        if cost < least * (1 - _LEAST_STEP) and least - cost > _LEAST_GAIN:
            gains[form], least = whole - cost, cost
    spared = list(gains)[1 : max(1, len(gains) - _MOST_FORMS + 1)]
    return {form: gain for form, gain in gains.items() if form not in spared}

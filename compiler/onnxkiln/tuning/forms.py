"""Under an error budget, a kernel's form is one more knob."""

from __future__ import annotations

from collections.abc import Sequence

from onnxkiln.codegen.backends import Backend
from onnxkiln.codegen.forms import Form
from onnxkiln.codegen.plan import KernelPlan
from onnxkiln.precision.chooser import Chooser, Chosen
from onnxkiln.precision.groups import NOMINAL_ERRORS
from onnxkiln.precision.sites import copy_in_form
from onnxkiln.records.file import Setting
from onnxkiln_passes.ir.graph import Node

FORM = "form"
_MOST_AMPLIFIED = 30  # Of a form's own error, in one kernel.


def tolerance(*plans: KernelPlan) -> float:
    """What rounding alone may put between their results."""
    return _MOST_AMPLIFIED * max(NOMINAL_ERRORS.get(plan.form, 0) for plan in plans)


class FormKnob:
    """With no budget, it leaves every kernel as it is."""

    def __init__(
        self, backend: Backend, chooser: Chooser | None = None, chosen: Chosen | None = None
    ) -> None:
        self._backend, self.chooser = backend, chooser
        self._sites = chosen.sites if chosen else {}

    def node_for(self, node: Node, knobs: Setting) -> Node:
        if FORM not in knobs or not (site := self._sites.get(node)):
            return node
        return copy_in_form(site.node, Form(knobs[FORM]), site.scales)

    def plan(self, node: Node, knobs: Setting) -> KernelPlan | None:
        forms = self._forms(node)
        if FORM in knobs and knobs[FORM] not in forms:
            return None
        plan = self._backend.plan(self.node_for(node, knobs), knobs)
        if plan and plan.form is not plan.kernel.form:  # Other knobs have ruled it out.
            return None
        if plan and len(forms) > 1:
            plan.knobs[FORM] = plan.form.value, forms
        return plan

    def _forms(self, node: Node) -> Sequence[str]:
        site = self._sites.get(node)
        return [form.value for form in self.chooser.forms_of(site)] if site and self.chooser else []

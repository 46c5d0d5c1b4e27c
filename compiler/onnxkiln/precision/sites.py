"""The kernels that could take another form, and their plans in each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxkiln.codegen.backends import Backend
from onnxkiln.codegen.forms import Form
from onnxkiln.codegen.kernel import Kernel
from onnxkiln.codegen.plan import KernelPlan
from onnxkiln.records.matching import kernel_nodes
from onnxkiln_passes.ir import composites, primitives
from onnxkiln_passes.ir.control import FUSED
from onnxkiln_passes.ir.graph import Function, Node, Value
from onnxkiln_passes.ir.regions import extract

from .outliers import Scales, rescale

_PRODUCTS = (
    primitives.matmul,
    primitives.conv,
    composites.grouped_matmul,
    composites.attention,
    composites.ragged_attention,
)
_INTEGERS = (Form.INT16, Form.INT8)


def steps_of(node: Node) -> Sequence[Node]:
    return node.regions[0].nodes if node.op is FUSED else [node]


def multiplies(node: Node) -> bool:
    return any(step.op in _PRODUCTS for step in steps_of(node))


def _reads_table(node: Node) -> bool:
    looks_up = any(step.op is primitives.gather for step in steps_of(node))
    return looks_up and any(x.data is not None and x.rank > 1 for x in node.operands)


def set_form(node: Node, form: Form, scales: Scales | None = None) -> None:
    if form is Form.FLOAT32:
        return
    attrs = node.attrs if node.op is FUSED else {}
    if scales and form in _INTEGERS:
        region, own = extract([node])
        operands: Sequence[Value] = rescale(region, own, scales)
    else:
        region, operands = (node.regions[0], node.operands) if node.op is FUSED else extract([node])
    node.op, node.attrs, node.regions = FUSED, {**attrs, "form": form.value}, (region,)
    node.use(operands)


def copy_in_form(node: Node, form: Form, scales: Scales | None = None) -> Node:
    """It may share the node's region, so it is dropped with `use(())` and never unlinked."""
    types = [x.type for x in node.results]
    copy = Node(node.op, node.operands, node.attrs, types, node.regions, node.origins)
    set_form(copy, form, scales)
    return copy


@dataclass(eq=False)
class Site:
    """One use of a kernel."""

    node: Node
    kernel: Kernel  # In float32.
    plan: KernelPlan  # Likewise. Like kernels share their plans.
    scales: Scales | None = None  # For its integer forms.

    def weights(self, plan: KernelPlan) -> Iterator[Value]:
        """The model's constants that one of its plans packs."""
        arguments = dict(zip(plan.kernel.body.params, self.kernel.arguments))
        for packed in plan.packed.values():
            yield from map(arguments.__getitem__, packed.recipe[1])


class Planner:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._plans: dict[tuple[str, Form], KernelPlan | None] = {}

    def sites(self, function: Function) -> list[Site]:
        sites = []
        for node in kernel_nodes(function.body):
            if multiplies(node) or _reads_table(node):
                kernel = Kernel(node)
                if plan := self._plan(node, kernel, Form.FLOAT32):
                    sites.append(Site(node, kernel, plan))
        return sites

    def plan(self, site: Site, form: Form) -> KernelPlan | None:
        """None if the kernel has no such form."""
        return self._plan(site.node, site.kernel, form)

    def _plan(self, node: Node, kernel: Kernel, form: Form) -> KernelPlan | None:
        if (key := (kernel.text, form)) not in self._plans:
            copy = copy_in_form(node, form)
            plan = self._backend.plan(copy, {})
            copy.use(())
            self._plans[key] = plan if plan and plan.form is form else None
        return self._plans[key]

"""The steps of a program: each distinct kernel is planned once, and each use gets its weights."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnxkiln_passes.ir.graph import Node, Value
from onnxkiln_passes.ir.sizes import Symbol
from onnxkiln_passes.plan_memory import MemoryPlan, uses
from onnxkiln_runtime.manifest import Step

from . import launcher, tir
from .kernel import Kernel
from .objects import digest
from .plan import Plan
from .schedules import make_plan
from .target import Target
from .tir import Tir
from .weights import Weights

Knobs = Callable[[Kernel], Mapping[str, object]]


class Planned(NamedTuple):
    function: str
    plan: Plan
    first_stage: int


@dataclass(frozen=True)
class Launch:
    function: str
    step: int
    first_stage: int
    operands: Sequence[Value]
    weights: Sequence[int]
    symbols: Sequence[Symbol]
    record_length: int


class Steps:
    def __init__(self, target: Target, memory: MemoryPlan, knobs: Knobs) -> None:
        self.target, self.memory, self.knobs = target, memory, knobs
        self.weights = Weights()
        self.kernels: dict[str, Planned] = {}
        self.stages: list[str] = []
        self.described: list[Step] = []
        self._numbers: dict[Node, int] = {}

    def kernel(self, node: Node) -> Launch:
        kernel = Kernel(node)
        if kernel.text not in self.kernels:
            plan = make_plan(kernel, self.target, self.knobs(kernel))
            name = f"kiln_{digest(kernel.text, [value for value, _ in plan.knobs.values()])}"
            self.kernels[kernel.text] = Planned(name, plan, len(self.stages))
            self.stages += [f"{name}_{k}" for k in range(len(plan.stages))]
        name, plan, first_stage = self.kernels[kernel.text]
        arguments = dict(zip(plan.kernel.body.params, kernel.arguments))
        return Launch(
            name,
            self.describe(node, schedule=plan.schedule),
            first_stage,
            [arguments[x] for x in plan.inputs()],
            [self.weights.packed(plan, buffer, arguments) for buffer in plan.packed],
            kernel.outer_symbols,
            launcher.record_length(plan),
        )

    def host(self, node: Node) -> int:
        host = {"name": node.attrs["name"], "config": json.loads(node.attrs["config"])}
        for key, values in (("operands", node.operands), ("results", node.results)):
            host[key] = [[x.dtype.name, x.rank] for x in values]
        return self.describe(node, schedule="host", host=host)

    def describe(self, node: Node, **details: Any) -> int:
        number = self._numbers[node] = len(self.described)
        sources = (self.memory.base(x).producer for x in uses(node))
        self.described.append(
            Step(
                name=f"{details['schedule']}_{number}",
                nodes=[origin.name for origin in node.origins],
                op_types=[origin.op_type for origin in node.origins],
                after=sorted({self._numbers[n] for n in sources if n in self._numbers}),
                **details,
            )
        )
        return number

    def dispatcher(self) -> Tir:
        """`kiln_kernel`, through which the thread pool runs a stage by its number."""
        code = tir.FunctionBuilder("kiln_kernel", 5)
        number, *arguments = code.parameters
        code.call_numbered(number, self.stages, *arguments)
        return code.finish()

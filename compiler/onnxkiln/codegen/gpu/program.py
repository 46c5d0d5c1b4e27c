"""Generates a function's GPU code, and the native library that drives it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from onnxkiln_passes.ir.graph import Function, Node
from onnxkiln_passes.planning.memory import plan_memory

from ...options import CompileOptions
from ..host.steps import Knobs, Steps
from ..program import Program, Progress, build
from ..target import Target
from . import cuda
from .host import GpuHost
from .kernels import DeviceKernels
from .placement import Placement
from .plan import GpuPlan


class GpuGenerator:
    def __init__(self, options: CompileOptions) -> None:
        self.options = options
        cubins = options.target == "cuda"
        self.architecture = cuda.find_architecture(options.gpu_arch) if cubins else None

    def plan(self, node: Node, target: Target, knobs: Mapping[str, object]) -> GpuPlan | None:
        kind = self.options.target
        kernels = DeviceKernels(kind, self.architecture, target, lambda _: knobs)
        return kernels.by_node[node][1].plan if kernels.add(node) else None

    def generate(
        self, function: Function, target: Target, knobs: Knobs, progress: Progress
    ) -> Program:
        progress("Writing GPU kernels", 0, 1)
        kernels = DeviceKernels(self.options.target, self.architecture, target, knobs)
        placement = Placement(function, kernels.add)
        memory = plan_memory(function, reuse=self.options.mem_pattern, on_device=placement.resident)
        host = GpuHost(function, memory, Steps(target, memory, {}), kernels, placement)
        program = build(host, progress)
        device = kernels.store(program.weights, progress) | {
            "architecture": self.architecture and f"sm_{self.architecture}",
            "weights": list(host.device_weights),
            "host_reads": [bool(placement.host_reads[x]) for x in function.body.params],
        }
        return replace(
            program,
            kernels=program.kernels + len(kernels.functions),
            cached=program.cached + kernels.cached,
            device=device,
        )

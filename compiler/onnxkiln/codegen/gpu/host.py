"""The host code of a GPU program. It queues commands, and calls back only to transfer a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.evaluate import static
from onnxkiln_passes.ir.expr import Buffer
from onnxkiln_passes.ir.graph import Block, Function, Node, Value
from onnxkiln_passes.ir.term import substitute
from onnxkiln_passes.planning.memory import MemoryPlan
from onnxkiln_runtime.gpu.commands import NO_OUTPUT, Command

from .. import tir
from ..host.frame import HostFunction
from ..host.generator import Host
from ..host.steps import Steps
from ..plan import byte_size
from ..tir import Tir
from .kernels import DeviceKernels
from .placement import DOWNLOAD, UPLOAD, Placement

_QUEUE, _QUEUED = "queue", "queued bytes"


class GpuHost(Host):
    def __init__(
        self,
        function: Function,
        memory: MemoryPlan,
        steps: Steps,
        kernels: DeviceKernels,
        placement: Placement,
    ) -> None:
        super().__init__(function, memory, steps)
        self.kernels, self.placement = kernels, placement
        self.device_weights: dict[tuple[int, int], int] = {}  # Numbered, by offset and size.
        self._shared_outputs = {
            position
            for x, position in memory.outputs.items()
            if placement.host_reads[x] + (x in placement.twins) > 1
        }

    def _block(self, h: HostFunction, block: Block, outputs: Sequence[int | None]) -> list[Tir]:
        if block is self.function.body:
            h[_QUEUE] = h[_QUEUED] = tir.integer(0)
        return super()._block(h, block, outputs)

    def _node(self, h: HostFunction, node: Node) -> None:
        if node.op is UPLOAD:
            self._make_room(h, node.result)
            self._transfer(h, node, node.result, self._address(h, node.operands[0]), NO_OUTPUT)
        elif node.op is DOWNLOAD:
            output = self.memory.outputs.get(node.result)
            h[node.result] = self._allocate(h, node.result, output)
            # An output that the host does not read may stay on the device.
            kept = NO_OUTPUT if output is None or output in self._shared_outputs else output
            self._transfer(h, node, node.operands[0], h[node.result], kept)
        elif node in self.kernels.by_node:
            self._launch(h, node)
        else:
            super()._node(h, node)
            if refusal := self.kernels.refusals.get(node):
                self.steps.described[-1].schedule += f" on the CPU: {refusal}"

    def _release(self, h: HostFunction, values: Sequence[Value]) -> None:
        resident = self.placement.resident
        super()._release(h, [x for x in values if x not in resident])
        words = [word for x in values if x in resident for word in (Command.RELEASE, resident[x])]
        self._enqueue(h, words)

    def _enqueue(self, h: HostFunction, words: Sequence[int | Tir]) -> None:
        if not words:
            return
        values = [tir.integer(int(word)) if isinstance(word, int) else word for word in words]
        used, added = h[_QUEUED], tir.integer(8 * len(words))
        h[_QUEUE] = h.code.allocate(
            "kiln_reserve", h.context, h[_QUEUE], used, tir.add(used, added)
        )
        h.copy(tir.add(h[_QUEUE], used), h.record(values, len(values))[1], added)
        h[_QUEUED] = tir.add(used, added)

    def _make_room(self, h: HostFunction, x: Value) -> None:
        self._enqueue(h, [Command.ALLOCATE, self.placement.resident[x], h.byte_size(x)])

    def _transfer(self, h: HostFunction, node: Node, x: Value, address: Tir, output: int) -> None:
        step = self.steps.describe(node, schedule=node.op.name)
        tensor, kept = map(tir.integer, (self.placement.resident[x], output))
        words = [h[_QUEUE], h[_QUEUED], tensor, address, h.byte_size(x), kept]
        _, record = h.record(words, len(words))
        h.code.call_checked("kiln_callback", h.context, tir.integer(step), record)
        h[_QUEUED] = tir.integer(0)

    def _weight_number(self, offset: int, buffer: Buffer) -> int:
        (size,) = static([byte_size(buffer)])
        return ~self.device_weights.setdefault((offset, size), len(self.device_weights))

    def _launch(self, h: HostFunction, node: Node) -> None:
        kernel, scheduled = self.kernels.by_node[node]
        plan, weights = scheduled.plan, self.steps.weights
        arguments = dict(zip(plan.kernel.body.params, kernel.arguments))
        values = {buffer: arguments[x] for x, buffer in plan.kernel.inputs.items()}
        values[plan.kernel.output] = node.result
        symbols = {inner: outer.size for inner, outer in zip(kernel.symbols, kernel.outer_symbols)}

        def tensor(buffer: Buffer) -> int:
            if buffer in plan.packed:
                return self._weight_number(weights.packed(plan, buffer, arguments), buffer)
            x = self.memory.base(values[buffer])
            x = self.placement.twins.get(x, x) if x not in self.placement.resident else x
            if x.data is None:
                return self.placement.resident[x]
            return self._weight_number(weights.constant(x), Buffer("", x.dtype, x.shape))

        def value(size: sizes.Size) -> Tir:
            return h.value(substitute(size, symbols))

        step = self.steps.describe(node, schedule=plan.schedule, form=plan.form.label)
        filled = sizes.all_of(sizes.less(0, size) for size in plan.kernel.result.shape)
        self._make_room(h, node.result)
        for function in scheduled.functions:
            grid = function.grid
            with h.code.if_(h.holds(substitute(sizes.minimum(filled, grid.active), symbols))):
                head = [
                    Command.LAUNCH,
                    step,
                    function.number,
                    value(grid.blocks),
                    value(grid.flops),
                ]
                self._enqueue(
                    h, [*head, *map(tensor, function.buffers), *map(value, function.sizes)]
                )

"""The programs that tuning runs: the model with its kernels' operands tapped, and one kernel."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxkiln.codegen.kernel import Kernel
from onnxkiln.frontend import Imported
from onnxkiln.records.problem import problem_of
from onnxkiln_passes.ir import control, primitives, sizes
from onnxkiln_passes.ir.dtypes import F32, I64, U8, Array
from onnxkiln_passes.ir.graph import Block, Function, Node, Type, Value
from onnxkiln_passes.ir.op import Op
from onnxkiln_passes.ir.sizes import Shape, Size, Symbol
from onnxkiln_passes.ir.term import free_symbols, substitute
from onnxkiln_passes.ir.ties import offered_ties
from onnxkiln_runtime.format.element_types import native_type
from onnxkiln_runtime.format.manifest import Port

from .jobs import BALLAST, BALLAST_ROW, CAPTURE, Feeds


@dataclass(frozen=True)
class Call:
    """One real call of a kernel."""

    size: int  # Of its problem.
    symbols: Sequence[int]  # As `Kernel.symbols`.
    feeds: Feeds  # For its probe, but for the ballast.


def _variables(node: Node) -> list[Value]:
    return [x for x in dict.fromkeys(node.operands) if x.data is None]


def tap(function: Function, tasks: Mapping[Node, int]) -> None:
    """Before each of the nodes, puts a host step that is given its sizes and operands."""

    def tapped(node: Node) -> list[Node]:
        if node not in tasks:
            return [node]
        symbols = [symbol.size for symbol in Kernel(node).outer_symbols]
        numbers = np.array(symbols, object if symbols else np.int64)
        operands = [Value(Type(I64, numbers.shape), data=numbers), *_variables(node)]
        attrs = {"name": CAPTURE, "config": json.dumps({"task": tasks[node]})}
        return [Node(control.HOST, operands, attrs, []), node]

    for block in list(function.body.blocks()):
        block.nodes = [new for node in block.nodes for new in tapped(node)]


def tapped_call(node: Node, captured: Sequence[Array]) -> Call:
    kernel, symbols = Kernel(node), captured[0].view(np.int64).tolist()
    feeds = {f"size{k}": np.array(value, np.int64) for k, value in enumerate(symbols)}
    for k, (x, content) in enumerate(zip(_variables(node), captured[1:], strict=True)):
        feeds[f"operand{k}"] = content.view(native_type(x.dtype.name))
    return Call(size_in_call(problem_of(kernel).size, kernel, symbols), symbols, feeds)


def size_in_call(size: Size, kernel: Kernel, symbols: Sequence[int]) -> int:
    return int(substitute(size, dict(zip(kernel.symbols, symbols, strict=True))))


def can_probe(node: Node) -> bool:
    """A probe knows only the kernel's own sizes, and none of the model's loops."""
    symbols = Kernel(node).outer_symbols
    shapes = tuple(x.shape for x in node.operands)
    listed = [x.data for x in node.operands if x.data is not None and x.data.dtype == object]
    used = free_symbols((shapes, *(tuple(data.flat) for data in listed)))
    return used <= set(symbols) and all(type(symbol) is Symbol for symbol in symbols)


def probe(node: Node) -> tuple[Imported, Node]:
    """A program that runs a copy of the node, with the caches as they are inside the model.

    Reading the ballast pushes the weights out. Then the operands are written, as by earlier
    kernels, and so is the memory that the result will take.
    """
    inputs: dict[str, Value] = {}
    nodes: list[Node] = []

    def add(op: Op, x: Value, result: Shape, **attrs: object) -> Value:
        nodes.append(Node(op, [x], attrs, [Type(x.dtype, result)]))
        return nodes[-1].result

    def reshaped(x: Value, shape: Shape) -> Value:
        return add(primitives.reshape, x, shape, shape=shape)

    def written(x: Value, shape: Shape) -> Value:
        return add(primitives.broadcast, x, shape, shape=shape)

    for k, symbol in enumerate(Kernel(node).outer_symbols):
        scalar = inputs[f"size{k}"] = Value(Type(I64, ()))
        nodes.append(Node(control.BIND_DIM, [scalar], {"defines": (symbol.size,)}, []))
    rows = sizes.symbol("probe_rows")
    inputs[BALLAST] = Value(Type(F32, (rows, BALLAST_ROW)))
    add(primitives.reduce, inputs[BALLAST], (rows, 1), combine="add", axes=(1,))
    copies = {}
    for k, x in enumerate(_variables(node)):
        flat = inputs[f"operand{k}"] = Value(Type(x.dtype, (sizes.symbol(f"probe_count{k}"),)))
        copies[x] = reshaped(written(flat, flat.shape), x.shape)
    for x in node.results:
        written(Value(Type(U8, ()), data=np.ones((), np.uint8)), (x.count * x.dtype.itemsize,))
    operands, types = [copies.get(x, x) for x in node.operands], [x.type for x in node.results]
    nodes.append(measured := Node(node.op, operands, node.attrs, types, node.regions))
    measured.origins = node.origins
    for tie in offered_ties(measured):  # The knobs of an update are those of its copy.
        written(tie.operand, tie.operand.shape)
    flat_results = [reshaped(x, (x.count,)) for x in measured.results]
    outputs = {f"result{k or ''}": written(x, x.shape) for k, x in enumerate(flat_results)}

    body = Block(list(inputs.values()))
    body.nodes = nodes
    body.use(list(outputs.values()))
    ports = [Port(name=name, dtype=x.dtype.name, rank=x.rank) for name, x in inputs.items()]
    results = [Port(name=name, dtype=x.dtype.name, rank=1) for name, x in outputs.items()]
    return Imported(Function(body), ports, results, {}, [], {}, 1), measured

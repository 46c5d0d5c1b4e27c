"""Builds a model's function.

The names of sizes may be false, and most unproved broadcasts are between equal sizes. So a model is
first built as if its names held and such sizes were equal. If that assumed anything, it is built
again with nothing assumed, and each run tests the inputs' sizes to choose between the two.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import onnx

from onnxkiln_passes.ir import ops, sizes
from onnxkiln_passes.ir.builder import building, current
from onnxkiln_passes.ir.dtypes import Array
from onnxkiln_passes.ir.errors import IRError
from onnxkiln_passes.ir.graph import Block, Function, Value
from onnxkiln_passes.ir.term import free_symbols
from onnxkiln_runtime.errors import InvalidArgument, InvalidGraph, OnnxKilnError, Unsupported
from onnxkiln_runtime.format.manifest import Manifest, Port

from ..options import CompileOptions
from ..ranks import require_ranks
from . import ports
from .control import flow
from .control.blame import UnsupportedNode
from .control.flow import Arm, Items
from .reading.files import Model, TensorReader, read_model
from .reading.graphs import Decoder, SourceGraph, opsets_of
from .reading.tensors import Strings
from .translation.library import Library
from .translation.translator import Scope, Translator
from .values import containers
from .values.containers import Form


@dataclass(frozen=True)
class Imported:
    function: Function  # Its parameters and results are the ports' native tensors, in order.
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    defaults: Mapping[str, Array]  # Of the inputs that have one, in their storage types.
    strings: Sequence[str]
    metadata: dict[str, Any]
    nodes: int


def import_model(model: Model, options: CompileOptions | None = None) -> Imported:
    proto = read_model(model)
    with _naming(model), building(Function()):
        options = options or CompileOptions()
        return _import(proto, TensorReader(model, options.data_folder), options)


@contextmanager
def _naming(model: Model) -> Iterator[None]:
    """Errors become public ones, which name the model's file."""
    prefix = f"{os.fspath(model)}: " if isinstance(model, str | os.PathLike) else ""
    try:
        yield
    except IRError as error:
        raise InvalidGraph(f"{prefix}{error}") from error
    except UnsupportedNode as error:
        raise Unsupported(f"{prefix}{error}") from error
    except OnnxKilnError as error:
        raise type(error)(f"{prefix}{error}") from error


def declared_manifest(model: Model, options: CompileOptions) -> Manifest:
    """The ports and metadata that a model declares. An input with no rank is "unranked"."""
    proto = read_model(model)
    with _naming(model):
        graph = Decoder(TensorReader(model, options.data_folder), Strings(), {}).graph(proto.graph)
        inputs, _ = _inputs(proto, graph, options)
        outputs = list(map(ports.declared_output, _outputs(proto, options)))
    return Manifest(inputs=inputs, outputs=outputs, target={}, metadata=_metadata(proto))


def _inputs(
    proto: onnx.ModelProto, graph: SourceGraph, options: CompileOptions
) -> tuple[list[Port], dict[str, Value]]:
    """The ports, and the defaults of those that have one."""
    # Up to IR version 3, every weight had to be listed as an input.
    overridable = proto.ir_version > 3
    fed = [info for info in proto.graph.input if overridable or info.name not in graph.constants]
    defaults = {i.name: graph.constants[i.name] for i in fed if i.name in graph.constants}
    inputs = ports.input_ports(fed, defaults, options)
    for port in inputs:
        port.default = {"shape": defaults[port.name].shape} if port.name in defaults else None
    return inputs, defaults


def _outputs(proto: onnx.ModelProto, options: CompileOptions) -> list[onnx.ValueInfoProto]:
    """The model's own, and then the tensors to keep."""
    declared = {info.name for info in proto.graph.output}
    kept = [name for name in dict.fromkeys(options.keep) if name not in declared]
    return [*proto.graph.output, *(onnx.ValueInfoProto(name=name) for name in kept)]


def _import(proto: onnx.ModelProto, tensors: TensorReader, options: CompileOptions) -> Imported:
    function, strings = current().function, Strings()
    decoder = Decoder(tensors, strings, opsets_of(proto.opset_import))
    infos = _outputs(proto, options)
    kept = [info.name for info in infos[len(proto.graph.output) :]]
    graph = decoder.graph(proto.graph, kept)
    for name in graph.captures.intersection(kept):
        raise InvalidArgument(f"there is no tensor {name!r} to keep")
    library = Library(decoder, proto.functions, options.custom_ops)
    library.require_support(graph)

    inputs, defaults = _inputs(proto, graph, options)
    require_ranks(inputs)
    parameters = [pair for port in inputs for pair in ports.parameters(port)]
    function.body.params = tuple(value for value, _ in parameters)

    def build(tensors: Sequence[Value]) -> Items:
        forms = list(map(ports.form_of_port, inputs))
        items = containers.unflatten(forms, iter(tensors), port=True)
        arguments = {port.name: item for port, item in zip(inputs, items)}
        scope = Scope().child({**graph.constants, **arguments})
        return Translator(library, strings).run(graph, scope)

    outputs = _guarded(build, parameters)
    forms = list(map(containers.form_of, outputs))
    results = containers.flatten(outputs, forms, port=True)
    function.body.use(results)
    return Imported(
        function,
        inputs,
        _output_ports(infos, forms, function.body),
        {name: value.data for name, value in defaults.items() if value.data is not None},
        list(strings.handles),
        _metadata(proto),
        len(proto.graph.node),
    )


def _guarded(
    build: Callable[[Sequence[Value]], Items],
    parameters: Sequence[tuple[Value, Sequence[int | str | None]]],
) -> Items:
    builder, tensors = current(), [value for value, _ in parameters]
    first_named: dict[object, sizes.Size] = {}

    def trusting(x: Value, declared: Sequence[int | str | None]) -> Value:
        pairs = list(zip(x.shape, declared))
        shape = [first_named.setdefault(name, n) if name is not None else n for n, name in pairs]
        for own, shared in zip(x.shape, shape):
            if own != shared:
                builder.assume_equal(own, shared)
        return ops.relabel(x, shape)

    def general() -> Arm:
        builder.assumable = frozenset()
        return Arm(1).build(lambda: build(tensors))

    builder.assumable = free_symbols(tuple(x.shape for x in tensors))
    try:
        trusted = Arm(1).build(lambda: build([trusting(*pair) for pair in parameters]))
    except IRError:
        if not builder.assumptions:
            raise
        return general().inline()
    if not builder.assumptions:
        return trusted.inline()
    trusted.condition = sizes.all_of(sizes.equal(a, b) for a, b in builder.assumptions)
    return flow.join([trusted, general()])


def _output_ports(
    infos: Sequence[onnx.ValueInfoProto], forms: Sequence[Form], body: Block
) -> list[Port]:
    found, position = [], 0
    for info, form in zip(infos, forms):
        position += form.optional
        found.append(ports.output_port(info, form, body.results[position].shape))
        position += 1 if form.kind in ("tensor", "zipmap") else 2
    return found


def _metadata(proto: onnx.ModelProto) -> dict[str, Any]:
    return {
        "producer_name": proto.producer_name,
        "graph_name": proto.graph.name,
        "domain": proto.domain,
        "description": proto.doc_string,
        "graph_description": proto.graph.doc_string,
        "version": proto.model_version,
        "custom_metadata_map": {entry.key: entry.value for entry in proto.metadata_props},
    }

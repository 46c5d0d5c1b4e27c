"""Cuts smaller models out of an ONNX model."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxkiln.frontend.ports import declare_shape
from onnxkiln.frontend.reading.files import TensorReader, read_model
from onnxkiln.frontend.reading.graphs import Decoder, SourceNode, opsets_of
from onnxkiln.frontend.reading.tensors import Strings
from onnxkiln.options import CompileOptions

MOST_INLINE_BYTES = 1 << 30  # Protobuf stops at 2 GiB.


class Whole:
    """A model's main graph, in which a node with subgraphs is one node."""

    def __init__(
        self, proto: onnx.ModelProto, tensors: TensorReader, keep: Sequence[str] = ()
    ) -> None:
        self.proto, self._tensors = proto, tensors
        decoder = Decoder(self._tensors, Strings(), opsets_of(self.proto.opset_import))
        self.graph = decoder.graph(self.proto.graph, keep)
        self.makers = {name: node for node in self.graph.nodes for name in node.outputs if name}
        self._protos = {name: node for node in self.proto.graph.node for name in node.output}

    @classmethod
    def read(cls, path: Path, options: CompileOptions) -> "Whole":
        proto = read_model(path)
        for info in proto.graph.input:
            if info.name in options.shapes:
                declare_shape(info, options.shapes[info.name])
            for dim in info.type.tensor_type.shape.dim:
                if dim.dim_param in options.dims:
                    dim.dim_value = options.dims[dim.dim_param]
        return cls(proto, TensorReader(path), options.keep)

    def opened(
        self,
        node: SourceNode,
        attribute: str,
        values: Mapping[str, Any],
        shapes: Mapping[str, Sequence[int | None]],
    ) -> "Whole":
        """The model of a node's subgraph, which takes `values`, and of what that reads here."""
        subgraph = node.attributes[attribute]
        inner, above = subgraph.proto.g, self.needed_for(subgraph.value.captures)
        reads = subgraph.value.captures.union(*(earlier.reads for earlier in above))
        model = self._model(above, reads, [x for x in self.proto.graph.input if x.name in reads])
        model.graph.input.extend(_describe(name, x, shapes[name]) for name, x in values.items())
        for field in ("node", "output", "initializer", "sparse_initializer"):
            getattr(model.graph, field).extend(getattr(inner, field))
        return Whole(model, self._tensors)

    def needed_for(self, outputs: Iterable[str], given: Collection[str] = ()) -> list[SourceNode]:
        """The nodes that compute `outputs` from the inputs and the `given` tensors, in order."""
        wanted, nodes = set(outputs), []
        for node in reversed(self.graph.nodes):
            if any(name in wanted and name not in given for name in node.outputs):
                wanted |= node.reads
                nodes.append(node)
        return nodes[::-1]

    def varying(self, inputs: Iterable[str]) -> set[str]:
        """The tensors that depend on these inputs."""
        names = set(inputs)
        for node in self.graph.nodes:
            if not names.isdisjoint(node.reads):
                names.update(node.outputs)
        return names

    def save_part(
        self,
        path: Path,
        outputs: Sequence[str],
        values: Mapping[str, Any],
        results: Sequence[Any] = (),
    ) -> dict[str, Any]:
        """Write the model that computes `outputs` from `values`, and return those that it takes.

        A value may be that of an input, or of an inner tensor, which then becomes an input.
        `results`, where known, give the outputs their types.
        """
        source, nodes = self.proto.graph, self.needed_for(outputs, values)
        made = {name for node in nodes for name in node.outputs}
        reads = {*outputs, *(name for node in nodes for name in node.reads)} - made
        feeds = {name: value for name, value in values.items() if name in reads}
        # An input that is left at its default becomes a constant, where the IR version allows.
        listed = feeds if self.proto.ir_version > 3 else reads
        inputs = [info for info in source.input if info.name in listed]
        inputs += [_describe(name, x, x.shape) for name, x in feeds.items() if name in self.makers]
        declared = {info.name: info for info in source.output}
        for name, result in zip(outputs, results):
            if isinstance(result, np.ndarray):
                declared[name] = _describe(name, result, [None] * result.ndim)
        model = self._model(nodes, reads, inputs)
        model.graph.output.extend(declared.get(x, onnx.ValueInfoProto(name=x)) for x in outputs)
        weight_bytes = 0
        for tensor in _tensors_of(model.graph):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.CopyFrom(numpy_helper.from_array(self._tensors.dense(tensor), tensor.name))
            weight_bytes += tensor.ByteSize()
        data = path.with_suffix(".data")
        data.unlink(missing_ok=True)  # onnx would append to it.
        external = weight_bytes > MOST_INLINE_BYTES
        onnx.save(model, path, save_as_external_data=external, location=data.name)
        return feeds

    def _model(
        self, nodes: Sequence[SourceNode], reads: set[str], inputs: Sequence[onnx.ValueInfoProto]
    ) -> onnx.ModelProto:
        """It has the weights among `reads`, and no outputs yet."""
        source = self.proto.graph
        protos = [self._protos[next(filter(None, node.outputs))] for node in nodes]
        model = helper.make_model(
            helper.make_graph(protos, source.name or "part", inputs, []),
            opset_imports=self.proto.opset_import,
            ir_version=self.proto.ir_version,
            functions=self.proto.functions,
        )
        model.graph.initializer.extend(t for t in source.initializer if t.name in reads)
        sparse = (t for t in source.sparse_initializer if t.values.name in reads)
        model.graph.sparse_initializer.extend(sparse)
        return model


def _describe(name: str, array: Any, shape: Sequence[int | None]) -> onnx.ValueInfoProto:
    element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, element_type, shape)


def _tensors_of(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            elif attribute.HasField("g"):
                yield from _tensors_of(attribute.g)

"""The model's inputs and outputs, as the manifest's ports and the function's tensors."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx

from onnxkiln_passes.ir.builder import current
from onnxkiln_passes.ir.dtypes import BOOL, I64, DType, named
from onnxkiln_passes.ir.graph import Type, Value
from onnxkiln_passes.ir.sizes import Size
from onnxkiln_runtime.errors import InvalidArgument, Unsupported
from onnxkiln_runtime.format.manifest import Port

from ..options import CompileOptions
from .reading.tensors import dtype_of
from .values.containers import Form

_UNNAMED = ("", "?")


def declared_form(type_: onnx.TypeProto) -> Form:
    match type_.WhichOneof("value"):
        case "tensor_type":
            tensor = type_.tensor_type
            rank = len(tensor.shape.dim) if tensor.HasField("shape") else None
            return Form("tensor", dtype_of(tensor.elem_type), rank)
        case "optional_type":
            return replace(declared_form(type_.optional_type.elem_type), optional=True)
        case "sequence_type" if type_.sequence_type.elem_type.HasField("tensor_type"):
            return replace(declared_form(type_.sequence_type.elem_type), kind="sequence")
        case "map_type" if type_.map_type.value_type.HasField("tensor_type"):
            return replace(declared_form(type_.map_type.value_type), kind="map", rank=1)
    raise Unsupported("its type is not a tensor, nor a sequence, map or optional of tensors")


def _tensor_type(type_: onnx.TypeProto) -> onnx.TypeProto.Tensor:
    kind = type_.WhichOneof("value")
    if kind in ("optional_type", "sequence_type"):
        return _tensor_type(getattr(type_, kind).elem_type)
    return type_.tensor_type


def _dimensions(type_: onnx.TypeProto) -> Sequence[onnx.TensorShapeProto.Dimension]:
    return list(_tensor_type(type_).shape.dim)


def _declared_size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param in _UNNAMED else dim.dim_param


def declare_shape(info: onnx.ValueInfoProto, shape: Sequence[int | str | None]) -> None:
    """Gives an input what it lacks of `shape`."""
    tensor = _tensor_type(info.type)
    if not tensor.elem_type:
        raise InvalidArgument(f"input {info.name!r} holds no tensor, and so takes no shape")
    if not tensor.HasField("shape"):
        tensor.CopyFrom(onnx.helper.make_tensor_type_proto(tensor.elem_type, shape).tensor_type)
    declared = list(map(_declared_size, tensor.shape.dim))
    if not _agree(declared, shape):
        raise InvalidArgument(f"input {info.name!r} has the shape {declared}, not {list(shape)}")
    for dim, own, size in zip(tensor.shape.dim, declared, shape):
        if size is not None and not isinstance(own, int):
            setattr(dim, "dim_value" if isinstance(size, int) else "dim_param", size)


def _agree(a: Sequence[object], b: Sequence[object]) -> bool:
    fixed = [(x, y) for x, y in zip(a, b) if isinstance(x, int) and isinstance(y, int)]
    return len(a) == len(b) and all(x == y for x, y in fixed)


def input_ports(
    inputs: Sequence[onnx.ValueInfoProto], defaults: Mapping[str, Value], options: CompileOptions
) -> list[Port]:
    inputs = list(map(copy.deepcopy, inputs))
    by_name = {info.name: info for info in inputs}
    for name, shape in options.shapes.items():
        if name not in by_name:
            raise InvalidArgument(f"there is no input {name!r} (inputs: {', '.join(by_name)})")
        declare_shape(by_name[name], shape)
    names = {dim.dim_param for info in inputs for dim in _dimensions(info.type)} - {*_UNNAMED}
    for name in sorted(options.dims.keys() - names) if options.strict_dims else ():
        known = ", ".join(sorted(names)) or "none"
        raise InvalidArgument(f"no input has a size called {name!r} (named sizes: {known})")
    return [_input_port(info, defaults.get(info.name), options) for info in inputs]


def _input_port(info: onnx.ValueInfoProto, default: Value | None, options: CompileOptions) -> Port:
    try:
        form, dims = declared_form(info.type), _dimensions(info.type)
    except Unsupported as error:
        raise Unsupported(f"input {info.name!r}: {error}") from error
    shape: list[int | str | None] = []
    denotations = {name.lower(): size for name, size in options.denotations.items()}
    for dim in dims:
        size = _declared_size(dim)
        fixed = options.dims.get(dim.dim_param, denotations.get(dim.denotation.lower()))
        shape.append(size if fixed is None or isinstance(size, int) else fixed)
    if default is not None and shape and not _agree(shape, default.shape):
        raise InvalidArgument(f"input {info.name!r} has the shape {shape}, but its default has not")
    rank = form.rank if default is None else default.rank
    keys = info.type.map_type.key_type
    return Port(
        name=info.name,
        dtype=form.dtype.name,
        rank=1 if rank is None else rank,
        shape=shape,
        kind="unranked" if rank is None and form.kind == "tensor" else form.kind,
        optional=form.optional,
        denotations=[dim.denotation for dim in dims] if any(d.denotation for d in dims) else (),
        key_dtype=dtype_of(keys).name if keys else None,
    )


def form_of_port(port: Port) -> Form:
    outline = (None,) * port.rank
    return Form(port.kind, named(port.dtype), port.rank, port.optional, outlines=(outline,))


def parameters(port: Port) -> list[tuple[Value, Sequence[int | str | None]]]:
    """An input's tensors, each free size a new symbol, with the sizes that the model declares."""
    dtype, fresh = named(port.dtype), current().function.fresh_symbol
    declared = port.shape if len(port.shape) == port.rank else [None] * port.rank
    parts = [(BOOL, ())] if port.optional else []
    layouts: dict[str, list[tuple[DType, Sequence[int | str | None]]]] = {
        "tensor": [(dtype, declared)],
        "sequence": [(dtype, [None]), (I64, [None, port.rank])],
        "map": [(named(port.key_dtype or "int64"), [None]), (dtype, [None])],
    }
    return [
        (Value(Type(dtype, tuple(n if isinstance(n, int) else fresh() for n in shape))), shape)
        for dtype, shape in (*parts, *layouts[port.kind])
    ]


def declared_output(info: onnx.ValueInfoProto) -> Port:
    """An output as the model declares it, which is all that is known before the inputs' ranks."""
    form, shape = declared_form(info.type), list(map(_declared_size, _dimensions(info.type)))
    return replace(output_port(info, form, ()), shape=shape)


def output_port(info: onnx.ValueInfoProto, form: Form, found: Sequence[Size]) -> Port:
    """`found` is the shape that follows from the inputs. The model's own only lends names."""
    declared = [_declared_size(dim) for dim in _dimensions(info.type)]
    shape: Sequence[int | str | None] = declared if form.kind == "unranked" else ()
    if form.kind == "tensor":
        names = declared if len(declared) == len(found) else [None] * len(found)
        shape = [size if isinstance(size, int) else name for size, name in zip(found, names)]
    if form.kind == "map":
        raise Unsupported(f"output {info.name!r} is a map")
    return Port(
        name=info.name,
        dtype=form.dtype.name,
        rank=1 if form.kind == "unranked" else form.rank or 0,
        shape=shape,
        kind=form.kind,
        optional=form.optional,
        labels=form.labels,
    )

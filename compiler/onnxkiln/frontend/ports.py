"""The model's inputs and outputs, as the manifest's ports and the function's tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx

from onnxkiln_passes.ir.builder import current
from onnxkiln_passes.ir.dtypes import BOOL, I64, DType, named
from onnxkiln_passes.ir.graph import Type, Value
from onnxkiln_passes.ir.sizes import Size
from onnxkiln_runtime.errors import InvalidArgument, Unsupported
from onnxkiln_runtime.manifest import Port

from ..options import CompileOptions
from .containers import Form
from .tensors import dtype_of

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


def _dimensions(type_: onnx.TypeProto) -> Sequence[onnx.TensorShapeProto.Dimension]:
    kind = type_.WhichOneof("value")
    if kind in ("optional_type", "sequence_type"):
        return _dimensions(getattr(type_, kind).elem_type)
    return list(type_.tensor_type.shape.dim)


def _declared_size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param in _UNNAMED else dim.dim_param


def input_ports(
    inputs: Sequence[onnx.ValueInfoProto], defaults: Mapping[str, Value], options: CompileOptions
) -> list[Port]:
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
    for dim in dims:
        size = _declared_size(dim)
        fixed = options.dims.get(dim.dim_param, options.denotations.get(dim.denotation))
        shape.append(size if fixed is None or isinstance(size, int) else fixed)
    rank = form.rank if default is None else default.rank
    if rank is None and form.kind == "tensor":
        raise Unsupported(f"input {info.name!r} has no declared shape: its rank must be known")
    keys = info.type.map_type.key_type
    return Port(
        name=info.name,
        dtype=form.dtype.name,
        rank=1 if rank is None else rank,
        shape=shape,
        kind=form.kind,
        optional=form.optional,
        denotations=[dim.denotation for dim in dims] if any(d.denotation for d in dims) else (),
        key_dtype=dtype_of(keys).name if keys else None,
    )


def form_of_port(port: Port) -> Form:
    return Form(port.kind, named(port.dtype), port.rank, port.optional)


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
        rank=form.rank or 0,
        shape=shape,
        kind=form.kind,
        optional=form.optional,
        labels=form.labels,
    )

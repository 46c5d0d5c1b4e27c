"""The kinds of op, and what follows from an op's one definition: its type, value and formula."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import Any

from .builder import building, current, trace
from .dtypes import Array
from .errors import IRError
from .evaluate import evaluate, settle, static
from .expr import Buffer, Const, Expr, Formula, const, when
from .graph import Block, Function, Node, Type, Value
from .scalars import NotConstantError
from .sizes import Shape, product, ravel

OPS: dict[str, Op] = {}

# Results this small fold as they are built, because a model's shape arithmetic needs them.
EAGER_ELEMENTS = 256
_EAGER_SIZES = 32  # Fewer if they are symbolic, because formulas spell those out one by one.


class Op:
    """An op with no formula: control flow, or anything else that the host function does itself."""

    def __init__(self, name: str, *, pure: bool = True) -> None:
        self.name, self.pure = name, pure
        OPS[name] = self

    def append(
        self,
        operands: Sequence[Value],
        attrs: Mapping[str, Any],
        types: Sequence[Type],
        regions: Sequence[Block] = (),
    ) -> tuple[Value, ...]:
        builder = current()
        builder.nodes.append(Node(self, operands, attrs, types, regions, builder.origins))
        return builder.nodes[-1].results

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)

    def __repr__(self) -> str:
        return self.name


def _named(name: str) -> Op:
    return OPS[name]


class TensorOp(Op):
    """An op with one result that NumPy can compute."""

    def result_type(self, operands: Sequence[Value], attrs: Mapping[str, Any]) -> Type:
        raise NotImplementedError

    def compute(self, operands: Sequence[Value], attrs: Mapping[str, Any]) -> Array:
        """The result for constant operands. Raises `NotConstantError` if sizes are in the way."""
        raise NotImplementedError

    def __call__(self, *operands: Value, **attrs: Any) -> Value:
        types, call = current().types, (self, *[x.type for x in operands], *attrs.items())
        if (type_ := types.get(call)) is None:
            type_ = types[call] = self.result_type(operands, attrs)
        if not isinstance(self, Composite) and all(x.data is not None for x in operands):
            most = _EAGER_SIZES if any(x.held_sizes for x in operands) else EAGER_ELEMENTS
            if isinstance(count := product(type_.shape), int) and 0 <= count <= most:
                # An error is left to run time, where the branch that holds it may never be taken.
                with contextlib.suppress(NotConstantError, IRError):
                    return Value(type_, data=self._fold(call, operands, attrs))
        return self.append(operands, attrs, [type_])[0]

    def _fold(self, call: Hashable, operands: Sequence[Value], attrs: Mapping[str, Any]) -> Array:
        arrays = [x.data for x in operands if x.data is not None]
        if any(array.size > EAGER_ELEMENTS for array in arrays):
            return self.compute(operands, attrs)
        contents = [(x.held_sizes or a.tobytes(), a.strides) for x, a in zip(operands, arrays)]
        folded, key = current().folded, (call, *contents)
        if key not in folded:
            folded[key] = self.compute(operands, attrs)
        return folded[key]


class FormulaOp(TensorOp):
    def formula(self, operands: Sequence[Formula], attrs: Mapping[str, Any]) -> Formula:
        raise NotImplementedError

    def result_type(self, operands: Sequence[Value], attrs: Mapping[str, Any]) -> Type:
        formula = self.formula([Formula.of(b) for b in buffers(operands)], attrs)
        return Type(formula.dtype, formula.shape)

    def compute(self, operands: Sequence[Value], attrs: Mapping[str, Any]) -> Array:
        names = buffers(operands)
        arrays = {name: x.data for name, x in zip(names, operands) if x.data is not None}
        return evaluate(self.formula([Formula.of(name) for name in names], attrs), arrays)


class Primitive(FormulaOp):
    """Defined by its result's shape and the element at each index."""

    def __init__(self, define: Callable[..., Formula]) -> None:
        super().__init__(define.__name__)
        self.define, self.__doc__ = define, define.__doc__

    def formula(self, operands: Sequence[Formula], attrs: Mapping[str, Any]) -> Formula:
        return self.define(*operands, **attrs)


class Composite(FormulaOp):
    """One node that means a body of other ops, so that a schedule can claim it whole."""

    def __init__(self, body: Callable[..., Value]) -> None:
        super().__init__(body.__name__)
        self.body, self.__doc__ = body, body.__doc__

    def formula(self, operands: Sequence[Formula], attrs: Mapping[str, Any]) -> Formula:
        with building(Function()):
            types = [Type(x.dtype, x.shape) for x in operands]
            block = trace(lambda *params: [self.body(*params, **attrs)], types)
        return compose(block, dict(zip(block.params, operands)))[block.results[0]]


class Irregular(TensorOp):
    """An op whose elements are not independent, so its NumPy code and loops are hand-written."""

    def __init__(self, infer: Callable[..., Type], numpy: Callable[..., Array]) -> None:
        super().__init__(infer.__name__)
        self.infer, self.numpy, self.__doc__ = infer, numpy, infer.__doc__

    def result_type(self, operands: Sequence[Value], attrs: Mapping[str, Any]) -> Type:
        return self.infer(*operands, **attrs)

    def compute(self, operands: Sequence[Value], attrs: Mapping[str, Any]) -> Array:
        dtype, shape = self.result_type(operands, attrs)
        static(shape)
        if any(x.held_sizes for x in operands):
            raise NotConstantError
        return settle(self.numpy(*(x.data for x in operands), **attrs), dtype)


def buffers(values: Sequence[Value]) -> list[Buffer]:
    return [Buffer(f"x{i}", x.dtype, x.shape) for i, x in enumerate(values)]


def is_literal(value: Value) -> bool:
    """Whether a value is a constant that formulas spell out, instead of reading it from memory."""
    data = value.data
    return data is not None and (data.dtype == object or data.size <= 1 or not any(data.strides))


def literal(value: Value) -> Formula:
    data = value.data
    assert data is not None

    def element(index: Shape) -> Expr:
        if data.dtype != object:
            return (
                Const(value.dtype, data.flat[0].tobytes()) if data.size else const(0, value.dtype)
            )
        position, result = ravel(index, value.shape), const(data.flat[0], value.dtype)
        for k, item in enumerate(data.flat):
            result = when([position - k], const(item, value.dtype), result)
        return result

    return Formula(value.dtype, value.shape, element)


def compose(block: Block, known: Mapping[Value, Formula]) -> dict[Value, Formula]:
    """The formula of each value in a block, given those of its parameters. This is fusion."""
    formulas = dict(known)
    for node in block.nodes:
        for operand in node.operands:
            if operand not in formulas and is_literal(operand):
                formulas[operand] = literal(operand)
        if isinstance(node.op, FormulaOp) and node.result not in formulas:
            made = node.op.formula([formulas[x] for x in node.operands], node.attrs)
            formulas[node.result] = Formula(made.dtype, made.shape, cache(made.element))
    return formulas

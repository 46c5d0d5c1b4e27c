"""Runs a program with NumPy. Slow, and the meaning that every pass must keep."""

from __future__ import annotations

import json
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from . import control, primitives, sizes
from .builder import building, trace
from .dtypes import Array
from .errors import IRError, require
from .evaluate import settle
from .graph import Block, Function, Node, Type, Value
from .op import Composite, TensorOp
from .sizes import Size, Symbol
from .term import free_symbols, substitute

Host: TypeAlias = Callable[[str, Sequence[Array], Mapping[str, Any]], Sequence[Array]]


def interpret(function: Function, arrays: Sequence[Array], host: Host | None = None) -> list[Array]:
    """The results, in storage types. `host(name, operands, config)` performs host steps."""
    params = function.body.params
    require(len(arrays) == len(params), f"expected {len(params)} inputs, not {len(arrays)}")
    machine = _Machine(host)
    machine.bind(params, arrays, free_symbols(tuple(x.shape for x in params)))
    return machine.run(function.body)


class _Machine:
    def __init__(self, host: Host | None) -> None:
        self.host = host
        self.arrays: dict[Value, Array] = {}
        self.sizes: dict[Symbol, Size] = {}

    def resolve(self, part: Any) -> Any:
        """Sizes, nested in tuples, as integers."""
        result = substitute(part, self.sizes)
        require(not free_symbols(result), f"{result} is not defined yet")
        return result

    def define(self, symbol: Size, number: int) -> None:
        if name := sizes.as_symbol(symbol):
            require(name.signed or number >= 0, f"a size would be {number}")
            self.sizes[name] = number

    def read(self, value: Value) -> Array:
        if value.data is None:
            return self.arrays[value]
        if not value.held_sizes:
            return value.data
        items = np.array(self.resolve(value.held_sizes), object)
        return settle(items.reshape(value.data.shape), value.dtype)

    def bind(
        self, values: Sequence[Value], arrays: Sequence[Array], defined: Container[object] = ()
    ) -> None:
        """Give values their arrays, and the `defined` symbols in their shapes their sizes."""
        arrays = [np.asarray(array) for array in arrays]
        for value, array in zip(values, arrays, strict=True):
            for size, number in zip(value.shape, array.shape):
                if sizes.as_symbol(size) in defined:
                    self.define(size, number)
        for value, array in zip(values, arrays):
            fits = array.dtype == value.dtype.storage and array.shape == self.resolve(value.shape)
            require(fits, f"{value} cannot hold {array.dtype}{list(array.shape)}")
            self.arrays[value] = array

    def run(self, block: Block) -> list[Array]:
        for node in block.nodes:
            results = self.execute(node, [self.read(x) for x in node.operands])
            self.bind(node.results, results, free_symbols(node.defines))
        return [self.read(x) for x in block.results]

    def call(
        self, block: Block, arrays: Sequence[Array], defined: Container[object] = ()
    ) -> list[Array]:
        self.bind(block.params, arrays, defined)
        return self.run(block)

    def execute(self, node: Node, operands: list[Array]) -> Sequence[Array]:
        attrs = node.attrs
        match node.op:
            case TensorOp() as op:
                return [self.compute(op, node, operands)]
            case control.CHECK:
                if not self.resolve(attrs["condition"]):
                    control.check(0, attrs["message"], *self.resolve(attrs["values"]))
                return []
            case control.BIND_DIM:
                self.define(node.defines[0], int(operands[0].item()))
                return []
            case control.SPLICE:
                ranges = zip(operands, self.resolve(attrs["ranges"]))
                spans = [x.ravel()[start : start + length] for x, (start, length) in ranges]
                return [np.concatenate(spans).reshape(self.resolve(node.result.shape))]
            case control.IF:
                return self.run(node.regions[0 if self.resolve(attrs["condition"]) else 1])
            case control.LOOP:
                return self.loop(node, operands)
            case control.FUSED:
                return self.call(node.regions[0], operands)
            case control.HOST if self.host:
                return self.host(attrs["name"], operands, json.loads(attrs["config"]))
        raise IRError(f"cannot interpret {node.op}")

    def compute(self, op: TensorOp, node: Node, arrays: list[Array]) -> Array:
        attrs = {name: self.resolve(attr) for name, attr in node.attrs.items()}
        operands = [Value(Type(x.dtype, a.shape), data=a) for x, a in zip(node.operands, arrays)]
        if op is primitives.relabel:
            return arrays[0]
        if op is primitives.reshape:
            require(arrays[0].size == sizes.product(attrs["shape"]), "a reshape changes the count")
            return arrays[0].reshape(attrs["shape"])
        if isinstance(op, Composite):
            with building(Function()):
                body = trace(lambda *xs: [op.body(*xs, **attrs)], [x.type for x in operands])
            return _Machine(None).call(body, arrays)[0]
        return op.compute(operands, attrs)

    def loop(self, node: Node, carried: list[Array]) -> list[Array]:
        (body,), attrs, defined = node.regions, node.attrs, free_symbols(node.defines)
        for symbol in node.defines:
            self.define(symbol, 0)  # The sizes of stacks that stay empty.
        steps: list[list[Array]] = []
        for counter in range(self.resolve(attrs["trips"])):
            self.define(attrs["counter"], counter)
            results = self.call(body, carried, defined)
            carried = results[: len(carried)]
            steps.append(results[len(carried) :])
            if not self.resolve(attrs["proceed"]):
                break
        if not steps:
            stacks = node.results[len(carried) :]
            return carried + [np.empty(self.resolve(x.shape), x.dtype.storage) for x in stacks]
        changes = any(len({item.shape for item in items}) > 1 for items in zip(*steps))
        require(not changes, "a stacked value changes its shape between iterations")
        return carried + [np.stack(items) for items in zip(*steps)]

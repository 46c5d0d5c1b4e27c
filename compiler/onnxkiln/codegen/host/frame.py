"""The host code's state: one int64 array that holds every buffer's address and every symbol.

With nothing kept in registers, a long model splits into many short functions, which keeps compile
time linear.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.expr import Buffer, Expr
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Size, Symbol
from onnxkiln_passes.ir.term import Term, walk
from onnxkiln_runtime.format import abi

from .. import tir
from ..emit.emitter import Emitter
from ..target import Target
from ..tir import Tir
from ..tir.builder import FunctionBuilder
from .launcher import checked_bytes

_LONGEST_INLINED = 24  # In terms.


class Slots(dict[Hashable, int]):
    def __missing__(self, key: Hashable) -> int:
        self[key] = len(self)
        return self[key]


@dataclass
class Frame:
    target: Target
    slots: Slots = field(default_factory=Slots)
    # For each long formula, a function that puts its value in its slot. Many tensors share a size.
    formulas: dict[Term, HostFunction] = field(default_factory=dict)

    def open(self, name: str) -> HostFunction:
        code = FunctionBuilder(name, 2)
        return HostFunction(code, code.parameters[1], self)


class HostFunction:
    """Code with the parameters `(context, frame)`."""

    def __init__(self, code: FunctionBuilder, address: Tir, frame: Frame) -> None:
        self.code, self.frame, self.frame_address = code, frame, address
        self.context = code.parameters[0]
        self.emitter = Emitter(code, frame.target)
        self._words = code.array_at(address, "int64")

    def __getitem__(self, key: Hashable) -> Tir:
        return self.code.bind(tir.load(self._words, self.frame.slots[key]))

    def __setitem__(self, key: Hashable, value: Tir) -> None:
        self.code.store(self._words, self.frame.slots[key], value)

    def value(self, term: Size | Expr) -> Tir:
        """With its symbols as they are now."""
        if isinstance(term, int):
            return tir.integer(term)
        if term not in self.frame.formulas:
            if sum(1 for _ in walk(term)) <= _LONGEST_INLINED:
                return self._compute(term)
            function = self.frame.open(f"kiln_formula{len(self.frame.formulas)}")
            function["formula", term] = function._compute(term)
            self.frame.formulas[term] = function
        self.code.call(self.frame.formulas[term].code.name, self.context, self.frame_address)
        return self["formula", term]

    def _compute(self, term: Term) -> Tir:
        with self.emitter.scope():
            for symbol in (t for t in walk(term) if isinstance(t, Symbol)):
                self.emitter.define(symbol, self[symbol])
            return self.emitter.lower(term)

    def holds(self, condition: Size) -> Tir:
        return tir.not_equal(self.value(condition), tir.integer(0))

    def byte_size(self, x: Value) -> Tir:
        return self.value(checked_bytes(Buffer("", x.dtype, x.shape)))

    def set_symbols(
        self, shape: Sequence[Size], defined: Sequence[Term], values: Sequence[Tir]
    ) -> None:
        """Give their values to those sizes of `shape` that are among the `defined` symbols."""
        for size, value in zip(shape, values, strict=True):
            if size in defined:
                self[sizes.as_symbol(size)] = value

    def record(self, values: Sequence[Tir], length: int) -> tuple[Tir, Tir]:
        """A stack array that starts with `values`, after its header; its address."""
        array = self.code.stack_array("int64", abi.RECORD_HEADER + length)
        for position, value in enumerate(values, abi.RECORD_HEADER):
            self.code.store(array, position, value)
        return array, tir.address_of(array, abi.RECORD_HEADER)

    def copy(self, destination: Tir, source: Tir, nbytes: Tir) -> None:
        self.code.call("memcpy", destination, source, nbytes)

"""The emitter of one GPU function. Indices are 32-bit, and the host works out the sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import tirx

from onnxkiln_passes.ir import scalars as table
from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.dtypes import BOOL, I32, I64, DType
from onnxkiln_passes.ir.expr import (
    Apply,
    Buffer,
    Const,
    Expr,
    Index,
    Load,
    Lookup,
    Reduce,
    apply,
    const,
)
from onnxkiln_passes.ir.sizes import Atom, Counter, Poly, Shape, Size
from onnxkiln_passes.ir.term import Term, substitute, walk
from onnxkiln_runtime.gpu.commands import Fault

from .. import tir
from ..emit.emitter import Emitter
from ..emit.formulas import coalesce
from ..emit.intrinsics import Raw, accumulated
from ..tir import Tir
from ..tir.builder import FunctionBuilder
from .plan import GpuPlan, Grid, Unfit
from .scalars import Scalars, call, cast, small

_KERNEL_LAUNCH = 2  # TVM's number for the calling convention.
_SUM_BLOCK = 256  # Longer float sums are added up in blocks, to keep them accurate.


class DeviceEmitter(Emitter):
    """A subclass says how its language reaches the device's memory, and writes the source."""

    scalars: Scalars
    shared_bytes: int

    def __init__(self, plan: GpuPlan, name: str) -> None:
        super().__init__(FunctionBuilder(name, 0), plan.target)
        self.buffers: list[Buffer] = []  # The function's parameters, in order of first use.
        self.sizes: dict[tuple[Size, str], Tir] = {}
        self.written: set[Buffer] = set()
        self.may_fail = False
        self._symbols = frozenset(plan.kernel.symbols)
        self._counts = [node.result.count for node in plan.kernel.body.nodes]
        self._shared = 0

    def read(self, buffer: Buffer, position: Tir) -> Tir:
        raise NotImplementedError

    def write(self, buffer: Buffer, position: Tir, value: Tir) -> None:
        raise NotImplementedError

    def source(self, grid: Grid) -> str:
        raise NotImplementedError

    # The function

    def run(self, grid: Grid) -> None:
        for count in self._counts:  # So that even a tensor that is never stored is checked to fit.
            self.lower(count)
        block, thread = tirx.Var("block", "int32"), tirx.Var("thread", "int32")
        # TVM wants an extent for the blocks, but writes nothing that depends on it.
        with self._bound(block, "blockIdx.x", 2**31 - 1):
            with self._bound(thread, "threadIdx.x", grid.threads):
                number = 0 if grid.blocks == 1 else self.name_index(block, grid.blocks)
                grid.body(self, number, self.name_index(thread, grid.threads))

    def _bound(self, variable: Tir, tag: str, extent: int) -> Any:
        axis = tirx.IterVar(tvm.ir.Range(small(0), small(extent)), variable, 1, tag)
        return self.function.nested(
            lambda body: tirx.AttrStmt(axis, "thread_extent", small(extent), body)
        )

    def generate(self, kind: str, pointers: Sequence[Tir], declarations: Sequence[Tir]) -> str:
        """TVM's source for what was emitted. Its parameters end with the step and the sizes."""
        parameters = [*pointers, tirx.Var("step_number", "int32"), *self.sizes.values()]
        target = tvm.target.Target({"kind": kind, **({"arch": "sm_80"} if kind == "cuda" else {})})
        function = tirx.PrimFunc(parameters, self.function.body(*declarations)).with_attr(
            {
                "global_symbol": self.function.name,
                "calling_conv": _KERNEL_LAUNCH,
                "target": target,
                "tirx.noalias": True,
                "tirx.kernel_launch_params": ["blockIdx.x", "threadIdx.x"],
            }
        )
        build = tvm.get_global_func(f"target.build.{kind}")
        module = build(tvm.IRModule({self.function.name: function}), target)
        return str(module.inspect_source("cuda" if kind == "cuda" else ""))

    # Statements

    def _array(self, dtype: DType, shape: Sequence[int], scope: str) -> Buffer:
        buffer = Buffer(self._name(), dtype, tuple(shape), mutable=True)
        scalar = "uint32" if dtype is BOOL else self.scalars.register(dtype)
        count = sizes.product(shape)
        array = tirx.decl_buffer((count,), scalar, buffer.name, scope=scope, layout=None)
        self.function.emit(tirx.AllocBuffer(array))
        self.arrays[buffer] = array
        return buffer

    def local(self, dtype: DType, *shape: int) -> Buffer:
        return self._array(dtype, shape, "local")

    def shared(self, dtype: DType, *shape: int) -> Buffer:
        """Memory that a block's threads have in common."""
        size = sizes.product([*shape, max(4, dtype.itemsize)])
        assert isinstance(size, int)
        self._shared += size
        if self._shared > self.shared_bytes:
            raise Unfit("too much shared memory")
        return self._array(dtype, shape, "shared")

    def zeros(self, dtype: DType, count: int) -> Buffer:
        sums = self.local(dtype, count)
        for k in range(count):
            self.store(sums[k], const(0, dtype))
        return sums

    def unravel(self, position: Size, extents: Shape) -> Shape:
        return tuple(map(self.index, sizes.unravel(position, extents), extents))

    def variable(self, value: Expr) -> Load:
        place = self.local(value.dtype, 1)[0]
        self.store(place, value)
        return place

    def accumulator(self, combine: str, dtype: DType) -> Load:
        start = table.identity(combine, dtype)
        if self.scalars.is_checked(dtype):
            start = table.identity(combine, I32)
            start += start < 0  # Symmetric, as 32-bit constants are.
        return self.variable(const(start, dtype))

    def accumulate(self, total: Load, value: Expr, combine: str = "add") -> None:
        self.store(total, accumulated(combine, total, value))

    def require_elements(self, term: Reduce) -> None:
        """The greatest or least of no int64 is a number that 32 bits do not hold."""
        if self.scalars.is_checked(term.dtype) and term.combine in ("max", "min"):
            self.choose([-sizes.product(term.extents)], lambda: self.fail(Fault.OVERFLOW))

    def barrier(self) -> None:
        self.function.emit(
            tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared"))
        )

    def fail(self, fault: Fault) -> None:
        """The thread carries on, since others may wait for it at a barrier."""
        self.may_fail = True
        self.function.emit(tirx.Evaluate(call("int32", "fail", small(int(fault)))))

    def _fail_when(self, condition: Expr, fault: Fault) -> None:
        if not isinstance(condition, Const) or condition.array:
            with self.function.if_(self.lower(condition)):
                self.fail(fault)

    def store(self, place: Load, value: Expr) -> None:
        stored, position = self._statement(value), self.lower(place.address)
        stored = cast("uint32", stored) if place.dtype is BOOL else stored
        if place.buffer in self.arrays:
            self.function.emit(tirx.BufferStore(self.arrays[place.buffer], stored, [position]))
        else:
            self.written.add(place.buffer)
            self.write(self._parameter(place.buffer), position, stored)

    # Values

    def _parameter(self, buffer: Buffer) -> Buffer:
        if buffer not in self.buffers:
            self.buffers.append(buffer)
        return buffer

    def _is_size(self, term: Term) -> bool:
        return term.free <= self._symbols and not any(isinstance(t, Expr) for t in walk(term))

    def _size(self, size: Size, scalar: str) -> Tir:
        return self.sizes.setdefault((size, scalar), tirx.Var(f"size{len(self.sizes)}", scalar))

    def lower(self, term: Term | int) -> Tir:
        return small(term) if isinstance(term, int) else super().lower(term)

    def _bind(self, value: Tir, term: Term) -> Tir:
        """TVM's range analysis is slow and brittle, but stops at a call, even one with no name."""
        return self.function.bind(tir.call(str(value.ty.dtype), "", value))

    def _lower(self, term: Term) -> Tir:
        match term:
            case Poly() | Atom() if self._is_size(term):
                return self._size(term.size if isinstance(term, Atom) else term, "int32")
            case Const():
                return self.scalars.constant(term)
            case Index(size):
                return self._number(size)
            case Reduce():
                self.require_elements(term)
                return self.lower(self.combined(term.combine, *coalesce(term.counters, term.body)))
        return super()._lower(term)

    def _number(self, size: Poly) -> Tir:
        register = self.scalars.register(I64)
        if self._is_size(size):
            return self._size(size, register)
        low, high = sizes.interval(size)
        ((first, _), *_) = size.terms
        if max(-low, high) < 2**31 or size is first[0].size:
            return cast(register, self.lower(size))
        total = const(0, I64)
        for monomial, factor in size.terms:  # Unlike an index, it may well need 64 bits.
            part = const(factor, I64)
            for atom in monomial:
                part = part * const(atom.size, I64)
            total = total + part
        return self.lower(total)

    def combined(self, combine: str, counters: Sequence[Counter], body: Expr) -> Expr:
        """A reduction by this thread alone."""
        if not counters:
            return body
        first, *rest = counters
        self.hoist(body, counters)
        total = self.accumulator(combine, body.dtype)

        def steps(into: Load, start: Size, count: Size) -> None:
            with self.loop(count) as step:
                element = substitute(body, {first: self.index(start + step, first.extent)})
                self.accumulate(into, self.combined(combine, rest, element), combine)

        if combine != "add" or body.dtype.is_integer or sizes.at_most(first.extent, 4 * _SUM_BLOCK):
            steps(total, 0, first.extent)
            return self.let(total)
        with self.loop(sizes.ceil_divide(first.extent, _SUM_BLOCK)) as block:
            partial, start = self.accumulator(combine, body.dtype), block * _SUM_BLOCK
            steps(partial, start, sizes.minimum(_SUM_BLOCK, first.extent - start))
            self.accumulate(total, partial)
        return self.let(total)

    def _apply(self, term: Apply) -> Tir:
        operands = list(map(self.lower, term.operands))
        divides = term.name in ("div", "rem") and term.dtype.is_integer
        if divides and not isinstance(term, Raw):
            self._fail_when(apply("equal", term.operands[1], 0), Fault.DIVISION_BY_ZERO)
        simpler = self.scalars.expand(term)
        return self.scalars.lower(term, operands) if simpler is None else self.lower(simpler)

    def _quotient(self, dividend: Size, divisor: Size) -> Tir:
        a = self.lower(dividend)
        if isinstance(divisor, int) and divisor.bit_count() == 1:
            return tirx.RShift(a, small(divisor.bit_length() - 1))
        b = cast("uint32", self.lower(sizes.maximum(divisor, 1)))
        if sizes.at_most(0, dividend):
            return cast("int32", tirx.Div(cast("uint32", a), b))
        flip = self.function.bind(tirx.RShift(a, small(31)))  # floor(a / b) is ~(~a / b) below 0.
        quotient = tirx.Div(cast("uint32", tirx.BitwiseXor(a, flip)), b)
        return tirx.BitwiseXor(cast("int32", quotient), flip)

    def _lookup(self, position: Expr, extent: Size, site: int | None) -> Tir:
        index, least = position.astype(I64), -extent if position.dtype.kind == "int" else 0
        valid = (index >= const(least, I64)) & (index < const(extent, I64))
        self._fail_when(~valid, Fault.BAD_INDEX)
        index = apply("select", valid, index, 0).astype(I32)
        return self.lower(apply("select", index < 0, index + const(extent, I32), index))

    def _load(self, load: Load) -> Tir:
        address = load.address
        position = self.lower(address)
        if load.buffer in self.arrays:
            value = tirx.BufferLoad(self.arrays[load.buffer], [position])
        else:
            if any(isinstance(t, Lookup) and not sizes.at_most(1, t.extent) for t in walk(address)):
                # The index that stands in for a bad one is itself out of range on an empty axis.
                last = sizes.maximum(sizes.product(load.buffer.shape) - 1, 0)
                position = self.function.bind(tirx.Min(position, self.lower(last)))
            value = self.read(self._parameter(load.buffer), position)
        if load.dtype is BOOL:
            return tirx.NE(value, tir.integer(0, "uint32"))
        return value

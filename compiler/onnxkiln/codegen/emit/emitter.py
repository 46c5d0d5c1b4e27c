"""Loops, branches and stores over sizes and formulas. Schedules are written against this.

A formula or index that mentions a `Lane` is a vector, with one element for each of its values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import zip_longest
from typing import Any

from tvm import tirx

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.dtypes import BOOL, I64, U32, DType
from onnxkiln_passes.ir.expr import (
    Apply,
    Buffer,
    Const,
    Expr,
    Index,
    Load,
    Lookup,
    Reduce,
    When,
    when,
)
from onnxkiln_passes.ir.sizes import Counter, Extreme, Poly, Quotient, Size, Symbol
from onnxkiln_passes.ir.term import Term, substitute, walk
from onnxkiln_runtime.format import abi

from .. import tir
from ..target import Target
from ..tir import Tir, scalars
from ..tir.builder import FunctionBuilder
from . import reductions
from .expansions import expand
from .intrinsics import Intrinsic, Patched, Raw
from .lanes import SHUFFLED_STRIDES, Lane, Register, lane_of, lanes_in

# TVM expands each binding into a tree of all before it, which takes exponential time.
_DEEPEST_BINDING = 8


class Emitter:
    def __init__(self, function: FunctionBuilder, target: Target, record: Tir = None) -> None:
        """A kernel that fails says why in its `record`."""
        self.function, self.target, self.record = function, target, record
        # For each `Lookup.site`, what reports a bad index and the size of its axis.
        self.index_reports: Sequence[Callable[[Tir, Tir], None]] = ()
        self.arrays: dict[Buffer, Tir] = {}
        self._known: dict[Term, Tir] = {}
        self._scope: list[Term] = []  # What `_known` holds, oldest first.
        self._changing: set[Term] = set()  # Terms that read memory which a store may change.
        self._passing: list[Term] = []  # Those of them that are known, until the statement ends.
        self._names = 0
        self._depths: dict[Term, int] = {}  # How many bindings stand behind each.
        self._deepest = 0  # Among the operands of the term that is being lowered.

    # Statements

    def define(self, term: Term, value: Tir) -> None:
        self._known[term] = value
        self._scope.append(term)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is computed inside is not reused outside."""
        outer = len(self._scope)
        yield
        while len(self._scope) > outer:
            self._known.pop(self._scope.pop(), None)

    def _name(self) -> str:
        self._names += 1
        return f"t{self._names}"

    def name_index(self, value: Tir, extent: Size | None) -> Size:
        symbol = Symbol(self._name(), False) if extent is None else Counter(self._name(), extent)
        self.define(symbol, value)
        return symbol.size

    def index(self, size: Size, extent: Size | None = None) -> Size:
        """`size`, as a symbol that is known not to be negative, and to be below `extent`."""
        if extent == 1:
            return 0
        return size if isinstance(size, int) else self.name_index(self._opaque(size), extent)

    def _opaque(self, size: Poly) -> Tir:
        value = self.lower(size)
        deep = self._depths.get(size, 0) > 1
        return self.function.bind(self.function.hidden(value)) if deep else value

    def sealed(self, size: Size) -> Size:
        """As `index`, but LLVM computes it here, and does not fold it into later addresses."""
        if isinstance(size, int):
            return size
        pointer = tirx.reinterpret("handle", tirx.Cast("uint64", self.lower(size)))
        copy = tirx.call_llvm_intrin("handle", "llvm.launder.invariant.group", pointer)
        return self.name_index(
            self.function.bind(tirx.Cast("int64", tirx.reinterpret("uint64", copy))), None
        )

    def free_vector_registers(self) -> None:
        """Keeps values that LLVM hoists out of a loop from crowding out the sums that follow."""
        if self.target.vector_bytes == 32:
            self.function.emit(
                tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.x86.avx.vzeroupper"))
            )

    def read_index(self, value: Expr, extent: Size | None = None) -> Size:
        """As `index`, for an integer that comes from data."""
        position = self.function.hidden(self.lower(self.let(value.astype(I64))))
        return self.name_index(self.function.bind(position), extent)

    @contextmanager
    def loop(self, extent: Size) -> Iterator[Size]:
        if extent == 1:
            yield 0
            return
        with self.function.for_(self.lower(extent)) as variable, self.scope():
            yield self.name_index(variable, extent)

    @contextmanager
    def loops(self, extents: Sequence[Size]) -> Iterator[tuple[Size, ...]]:
        if not extents:
            yield ()
            return
        with self.loop(extents[0]) as first, self.loops(extents[1:]) as rest:
            yield (first, *rest)

    @contextmanager
    def repeat_while(self, flag: Load) -> Iterator[None]:
        """`flag` is an element of a local bool buffer."""
        with self.function.while_(self._load(flag)), self.scope():
            yield

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        """A vector of conditions holds if any of them does."""
        with self.function.if_(self._in_any_lane(self.lower(self.let(condition)))), self.scope():
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        with self.function.else_(), self.scope():
            yield

    def choose(
        self,
        margins: Sequence[Size],
        inside: Callable[[], object],
        outside: Callable[[], object] | None = None,
    ) -> None:
        """Emit `inside` for when no margin is negative. A side that is never taken is left out."""
        unsure = [m for m in dict.fromkeys(margins) if not sizes.at_most(0, m)]
        if not unsure:
            inside()
        elif not any(sizes.at_most(margin, -1) for margin in unsure):
            signs = reduce(tirx.BitwiseOr, map(self.lower, unsure))
            with self.function.if_(tirx.GE(signs, self.lower(0))), self.scope():
                inside()
            if outside:
                with self.otherwise():
                    outside()
        elif outside:
            outside()

    def vectors(self, extent: Size, widths: Sequence[int], body: Callable[[Size], object]) -> None:
        """Call `body` with vector indices that cover `extent`, of each width in turn, then less."""
        start: Size = 0
        for width in (*widths, 1):
            if isinstance(extent, int) and isinstance(start, int) and extent - start < widths[-1]:
                if extent > start:
                    body(start + lanes_in(extent - start))
                return
            if (count := (extent - start) // width) != 0:
                with self.loop(count) as step:
                    body(start + step * width + lanes_in(width))
            start += count * width

    def local(self, dtype: DType, *shape: int) -> Buffer:
        """Stack memory. Elements at constant indices end up in registers."""
        buffer = Buffer(self._name(), dtype, shape, mutable=True)
        count = sizes.product(shape)
        assert isinstance(count, int)
        self.arrays[buffer] = self.function.stack_array(scalars.memory_type(dtype), count)
        return buffer

    def attach(self, buffer: Buffer, address: Tir) -> None:
        self.arrays[buffer] = self.function.array_at(address, scalars.memory_type(buffer.dtype))

    def let(self, value: Expr) -> Expr:
        """`value` as it is now, whatever is stored later."""
        if isinstance(value, Const | Register):
            return value
        lane = lane_of(value)
        register = Register(self._name(), value.dtype, lane.size if lane else 0)
        self.define(register.whole, self._statement(value))
        self._depths[register.whole] = self._depths.get(value, 0)
        return register

    def store(self, place: Load, value: Expr) -> None:
        address, array = place.address, self.arrays[place.buffer]
        lane = lane_of(address)
        lanes = lane.width if lane else 1
        stored = tir.splat(self._statement(value), lanes)
        if place.dtype is BOOL:
            stored = tirx.Cast(tir.typed("uint8", lanes), stored)
        if not lane or sizes.stride_of(address, lane) == 1:
            self.function.emit(tirx.BufferStore(array, stored, [self._position(address)]))
            return
        stored = self.function.bind(stored)
        for k, position in enumerate(self._positions(address, lane)):
            self.function.emit(tirx.BufferStore(array, tir.shuffle([stored], [k]), [position]))

    def store_all(self, stores: Iterable[tuple[Load, Expr]]) -> None:
        """Independent stores. Their values are computed in step, which hides each one's latency."""
        stores = list(stores)
        outer = len(self._passing)
        for terms in zip_longest(*(self._steps_to(value, {}) for _, value in stores)):
            for term in filter(None, terms):
                self.lower(term)
        for place, value in stores:
            self.store(place, value)
        self._forget_since(outer)

    def _steps_to(self, term: Expr, steps: dict[Expr, None]) -> dict[Expr, None]:
        if isinstance(term, Apply) and term not in steps:
            for operand in term.operands:
                self._steps_to(operand, steps)
            if term.dtype.is_float and (simpler := expand(term)) is not None:
                self._steps_to(simpler, steps)
            steps[term] = None
        return steps

    def permute(self, vectors: Sequence[Expr], positions: Sequence[int]) -> Expr:
        """The lanes at `positions` of the vectors joined end to end. A scalar fills a vector."""
        register = Register(self._name(), vectors[0].dtype, lanes_in(len(positions)))
        values = [self._statement(vector) for vector in vectors]
        filled = [tir.splat(x, len(positions)) if tir.lanes_of(x) == 1 else x for x in values]
        mixed = tir.shuffle(filled, positions)
        self.define(register.whole, self.function.bind(mixed))
        return register

    def reinterpret(self, vector: Expr, lanes: int, dtype: DType) -> Expr:
        """The bits of `lanes` lanes, as fewer lanes of a wider type."""
        width = lanes * vector.dtype.itemsize // dtype.itemsize
        register = Register(self._name(), dtype, lanes_in(width))
        bits = tirx.reinterpret(
            tir.typed(dtype.name, width), tir.splat(self._statement(vector), lanes)
        )
        self.define(register.whole, self.function.bind(bits))
        return register

    def prefetch(
        self, buffer: Buffer, address: Size, *, near: bool = False, write: bool = False
    ) -> None:
        """Start reading a cache line. The address need not be valid."""
        element = tirx.BufferLoad(self.arrays[buffer], [self.lower(address)])
        hints = (tir.integer(n, "int32") for n in (int(write), 3 if near else 2, 1))
        hint = tirx.call_llvm_intrin("void", "llvm.prefetch", tirx.address_of(element), *hints)
        self.function.emit(tirx.Evaluate(hint))

    def hoist(self, value: Any, varying: Sequence[Symbol | None]) -> None:
        """Compute now the parts of `value` that do not depend on the `varying` counters."""

        def invariant(term: Term) -> bool:
            bound = all(s in self._known or isinstance(s, Lane) for s in term.free)
            return bound and term.free.isdisjoint(varying)

        for term in walk(value, lambda term: not invariant(term) and not isinstance(term, When)):
            if isinstance(term, Apply | Reduce | Lookup | When) and invariant(term):
                self._statement(term)

    def _fail_if(self, condition: Tir, status: int) -> None:
        with self.function.if_(self._in_any_lane(condition)):
            self._fail(status)

    def _fail(self, status: int) -> None:
        self.function.emit(
            tirx.BufferStore(self.record, tir.integer(status), [tir.integer(abi.RECORD_FAILURE)])
        )
        self.function.fail()

    def _in_any_lane(self, condition: Tir) -> Tir:
        if tir.lanes_of(condition) == 1:
            return condition
        return tir.intrinsic("bool", "llvm.vector.reduce.or", self.function.bind(condition))

    # Values

    def _statement(self, term: Term) -> Tir:
        outer = len(self._passing)
        value = self.lower(term)
        self._forget_since(outer)
        return value

    def _forget_since(self, outer: int) -> None:
        while len(self._passing) > outer:
            self._known.pop(self._passing.pop(), None)

    def lower(self, term: Term | int) -> Tir:
        if isinstance(term, int):
            return tir.integer(term)
        if (value := self._known.get(term)) is None:
            outer, self._deepest = self._deepest, 0
            value = self._lower(term)
            if not isinstance(value, tirx.Var | tirx.IntImm | tirx.FloatImm):
                value = self._bind(value, term)
            self._depths[term], self._deepest = self._deepest, outer
            self.define(term, value)
            inner = walk(term) if isinstance(term, Reduce | When) else (term, *term.children)
            if any(
                t in self._changing or (isinstance(t, Load) and t.buffer.mutable) for t in inner
            ):
                self._changing.add(term)
                self._passing.append(term)
        self._deepest = max(self._deepest, self._depths.get(term, 0))
        return value

    def _bind(self, value: Tir, term: Term) -> Tir:
        self._deepest += 1
        # TVM simplifies what is bound, which fails on some arithmetic, so it sees only indices.
        risky = isinstance(term, Apply) or self._deepest >= _DEEPEST_BINDING
        if risky and getattr(term, "dtype", I64) is not BOOL:
            value, self._deepest = self.function.hidden(value), 0
        return self.function.bind(value)

    def _together(self, *terms: Term | int) -> list[Tir]:
        values = [self.lower(term) for term in terms]
        lanes = max(map(tir.lanes_of, values))
        return [tir.splat(value, lanes) for value in values]

    def _lower(self, term: Term) -> Tir:
        match term:
            case Const():
                return scalars.constant(term)
            case Register(_, _, position):
                whole = self.lower(term.whole)
                if tir.lanes_of(whole) == 1 or sizes.as_symbol(position):
                    return whole
                return tir.shuffle([whole], [position])  # type: ignore[list-item]
            case Load():
                return self._load(term)
            case Patched():
                return self.lower(reductions.patched(self, term))
            case Apply():
                return self._apply(term)
            case Index(size):
                return self.lower(size)
            case When():
                return self.lower(reductions.guarded(self, term))
            case Reduce():
                return self.lower(reductions.reduced(self, term))
            case Lane():
                return tirx.Ramp(tir.integer(0), tir.integer(1), term.width)
            case Poly():
                return self._polynomial(term)
            case Quotient(dividend, divisor):
                return self._quotient(dividend, divisor)
            case Extreme(is_max, first, second):
                return (tirx.Max if is_max else tirx.Min)(*self._together(first, second))
            case Lookup(position, extent, site):
                return self._lookup(position, extent, site)
        raise AssertionError(f"{term} has no value here")

    def _apply(self, term: Apply) -> Tir:
        if term.name in ("div", "rem") and term.dtype.is_integer:
            zero = term.apply("equal", term.operands[1], 0)
            if not isinstance(term, Raw) and not (isinstance(zero, Const) and not zero.array):
                self._fail_if(self.lower(zero), abi.FAILED_DIVISION)
        for operand in term.operands:
            self.lower(operand)
        if (simpler := expand(term)) is not None:
            return self.lower(simpler)
        operands = self._together(*term.operands)
        if isinstance(term, Intrinsic):
            return scalars.call_on_words(term.name, term.elements, operands)
        return scalars.lower(term, operands, tir.lanes_of(operands[0]))

    def _polynomial(self, size: Poly) -> Tir:
        *varying, (last, offset) = size.terms
        if not last and len(varying) > 1:  # Neighbouring addresses then share all but one add.
            return tirx.Add(*self._together(size - offset, offset))
        lane = lane_of(size)
        lanes = lane.width if lane else 1
        terms = []
        # The innermost loop's terms come last, so that LLVM can hoist the sum of the others.
        for monomial, factor in sorted(size.terms, key=lambda term: _depth(term[0])):
            scale = [] if factor == 1 and monomial else [factor]
            factors = self._together(*scale, *sorted(monomial, key=lambda atom: _depth([atom])))
            terms.append(tir.splat(reduce(tirx.Mul, factors), lanes))
        return reduce(tirx.Add, terms)

    def _quotient(self, dividend: Size, divisor: Size) -> Tir:
        if isinstance(divisor, int) and divisor.bit_count() == 1:
            return tirx.RShift(*self._together(dividend, divisor.bit_length() - 1))
        a, b, sign = self._together(dividend, sizes.maximum(divisor, 1), 63)
        lanes = tir.lanes_of(a)
        small = all(
            0 <= low <= high < 2**32 for low, high in map(sizes.interval, (dividend, divisor))
        )
        unsigned = tir.typed(U32.name if small else "uint64", lanes)

        def divide(a: Tir) -> Tir:
            return tirx.Cast(
                tir.typed("int64", lanes), tirx.Div(*(tirx.Cast(unsigned, x) for x in (a, b)))
            )

        if sizes.at_most(0, dividend):
            return divide(a)
        flip = self.function.bind(tirx.RShift(a, sign))  # floor(a / b) is ~(~a / b) below zero.
        return tirx.BitwiseXor(divide(tirx.BitwiseXor(a, flip)), flip)

    def _lookup(self, position: Expr, extent: Size, site: int | None) -> Tir:
        self.lower(position)
        given, limit, zero = self._together(position.astype(I64), extent, 0)
        index, lanes = given, tir.lanes_of(given)
        if position.dtype.kind == "int":
            index = self.function.bind(
                tirx.Select(tirx.LT(given, zero), tirx.Add(given, limit), given)
            )
        bad = tirx.GE(*(tirx.Cast(tir.typed("uint64", lanes), x) for x in (index, limit)))
        with self.function.if_(self._in_any_lane(bad)), self.scope():
            if site is not None:
                if position.dtype.kind == "int":  # Found again, so that no register must keep it.
                    given = tirx.Select(tirx.LT(index, zero), tirx.Sub(index, limit), index)
                if lanes > 1:
                    only_bad = tirx.Select(bad, given, tir.splat(tir.integer(I64.limits[0]), lanes))
                    given = tir.intrinsic("int64", "llvm.vector.reduce.smax", only_bad)
                self.index_reports[site](given, self.lower(extent))
            self._fail(abi.FAILED_INDEX)
        return index

    def _position(self, address: Size) -> Tir:
        """Of one element, or of neighbouring ones."""
        if lane := lane_of(address):
            return tirx.Ramp(self.lower(address - lane.size), tir.integer(1), lane.width)
        return self.lower(address)

    def _positions(self, address: Size, lane: Lane) -> list[Tir]:
        if any(isinstance(t, Lookup) and lane in t.free for t in walk(address, _is_size)):
            vector = self.lower(address)
            return [tir.shuffle([vector], [k]) for k in range(lane.width)]
        return [self.lower(substitute(address, {lane: k})) for k in range(lane.width)]

    def _shuffled(self, array: Tir, first: Size, stride: int, lane: Lane) -> Tir:
        """A strided vector, picked from contiguous ones that reach no further than it does."""
        width, lowest = lane.width, min(0, stride * (lane.width - 1))
        span = abs(stride) * (width - 1) + 1
        starts = [lowest + min(k, span - width) for k in range(0, span, width)]
        vectors = [tirx.BufferLoad(array, [self._position(first + s + lane.size)]) for s in starts]
        held = [start + k for start in starts for k in range(width)]
        return tir.shuffle(vectors, [held.index(stride * k) for k in range(width)])

    def _load(self, load: Load) -> Tir:
        address, array = load.address, self.arrays[load.buffer]
        lane = lane_of(address)
        if not lane or (stride := sizes.stride_of(address, lane)) == 1:
            value = tirx.BufferLoad(array, [self._position(address)])
        elif isinstance(stride, int) and stride in SHUFFLED_STRIDES:
            value = self._shuffled(array, address - stride * lane.size, stride, lane)
        elif stride and sizes.interval(stride) == (0, 1) and len(load.index) == 1:
            first = address - stride * lane.size  # Only a run knows whether this broadcasts.
            return self.lower(
                when([stride - 1], load.buffer[first + lane.size], load.buffer[first])
            )
        else:
            elements = [tirx.BufferLoad(array, [at]) for at in self._positions(address, lane)]
            value = tir.shuffle(elements, range(lane.width))
        if load.dtype is BOOL:
            return tirx.NE(value, tir.splat(tir.integer(0, "uint8"), tir.lanes_of(value)))
        return value


def _is_size(term: Term) -> bool:
    return not isinstance(term, Lookup)


def _depth(monomial: Sequence[Term]) -> int:
    """When the youngest symbol in a monomial was named."""
    names = [s.name for atom in monomial for s in atom.free]
    return max(
        (int(name[1:]) for name in names if name[0] == "t" and name[1:].isdigit()), default=0
    )

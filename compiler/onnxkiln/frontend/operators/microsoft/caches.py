"""Caches of keys and values in which each entry of the batch has its own length."""

from __future__ import annotations

from dataclasses import dataclass

from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.dtypes import BOOL, F32, I8, I32, U8
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.primitives import put, write_rows
from onnxkiln_passes.ir.quantization import float_level
from onnxkiln_passes.ir.sizes import Size
from onnxkiln_runtime.errors import Unsupported

from ..indices import element
from ..layers.multi_head import positions, split_heads
from ..quantized.packing import bit_fields
from ..tensors.slicing import split_into


@dataclass(frozen=True)
class Span:
    """Where each entry's new tokens lie among its keys. All are [batch, 1, 1, 1]."""

    start: Value
    end: Value
    count: Value  # How many tokens go into the cache.
    is_padded: bool  # Whether that may be fewer than there are queries.

    @staticmethod
    def of(ends: Value, length: Size, total: Size, counts: Value | None = None) -> Span:
        count = counts or ops.from_size(length, I32)
        # A first prompt starts at zero, even where padding makes it end early.
        is_first = ops.from_size(0 if counts else sizes.equal(total, length), BOOL)
        start = ops.where(is_first, 0, ends - count)
        fits = (start >= 0) & (ends <= ops.from_size(total, I32))
        if counts:
            fits &= (counts >= 0) & (counts <= ops.from_size(length, I32))
        (all_fit,) = ops.to_sizes(ops.reduce(fits, "min", [0]))
        control.check(
            all_fit, "the lengths of the keys do not fit {0} of {1} tokens", length, total
        )
        return Span(start, ends, count, counts is not None)

    def places(self, length: Size) -> Value:
        """Of the queries, as [batch, length]."""
        return ops.reshape(self.start + positions(length, 2), (self.start.shape[0], length))

    def blanked(self, values: Value) -> Value:
        """Zeros beyond each entry's end, where a buffer may hold anything, even NaN."""
        return ops.where(positions(values.shape[2], 2) < self.end, values, 0)

    def written(
        self, past: Value | None, new: Value, capacity: Size, *, clear: bool = True
    ) -> Value:
        """`past` up to the start, then `new`, then zeros or the rest of `past`."""
        past = past or ops.full(put(new.shape, 2, 0), 0, new.dtype)
        past = ops.require_shape(past, put(new.shape, 2, past.shape[2]), "a size of the cache")
        return write_rows(past, new, self.start, self.count, length=capacity, clears=clear)


@dataclass(frozen=True)
class Storage:
    """How a cache holds its numbers: as they are, as int8, or as two codes in a uint8."""

    scale: Value | None
    bits: int

    @staticmethod
    def of(kind: str, scale: Value | None, bits: int, past: Value | None, new: Value) -> Storage:
        if kind == "NONE":
            return Storage(None, 0)
        require(kind in ("PER_TENSOR", "PER_CHANNEL") and scale, "a quantised cache needs a scale")
        assert scale
        if bits not in (4, 8) or (past and past.dtype is not (I8 if bits == 8 else U8)):
            raise Unsupported("a quantised cache must be int8, or 4-bit codes in uint8")
        shape = () if kind == "PER_TENSOR" else (new.shape[1], 1, new.shape[3])
        return Storage(ops.reshape(scale, shape), bits)

    def encoded(self, x: Value) -> Value:
        if self.scale is None:
            return x
        most, steps = 2 ** (self.bits - 1), ops.widen(x) / self.scale
        steps = ops.where(ops.equal(self.scale, 0), 0, steps)
        levels = float_level(steps, ops.constant(0, F32), (-most, most - 1))
        if self.bits == 8:
            return levels.astype(I8)
        pairs = ops.reshape((levels + most).astype(U8), (*x.shape[:3], x.shape[3] // 2, 2))
        return element(pairs, 0, 4) | element(pairs, 1, 4) << 4

    def decoded(self, x: Value) -> Value:
        if self.scale is None:
            return x
        return (x.astype(F32) if self.bits == 8 else bit_fields(x, 4).astype(F32) - 8) * self.scale


def grouped_heads(
    q: Value, k: Value | None, v: Value | None, own: int, shared: int
) -> tuple[Value, ...]:
    heads = (own, shared, shared)
    if k is None or v is None:
        return split_into(split_heads(q, sum(heads)), 1, heads)
    return tuple(map(split_heads, (q, k, v), heads))


def angles_at(cos: Value | None, sin: Value | None, places: Value) -> tuple[Value, Value]:
    require(cos and sin, "do_rotary needs cos_cache and sin_cache")
    assert cos and sin
    return ops.gather(cos, places), ops.gather(sin, places)

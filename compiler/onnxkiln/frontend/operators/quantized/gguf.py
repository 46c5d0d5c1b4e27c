"""DequantizePacked: the block formats of GGUF files, but for those that need large codebooks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxkiln_passes.ir import ops
from onnxkiln_passes.ir.dtypes import F16, F32, I8, U8, U16, U32, DType, opaque
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value

from ...reading.narrow_types import decode
from ...reading.tensors import dtype_of
from ...registry import converts
from .quantization import repeat_blocks

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class _Blocks:
    """Reads the fields of every block at once. Each is [blocks, values], from a byte offset."""

    rows: Value

    def bytes(self, start: int, count: int) -> Value:
        return ops.narrow(self.rows, 1, start, count)

    def signed(self, start: int, count: int) -> Value:
        return self.bytes(start, count).bitcast(I8).astype(F32)

    def float(self, start: int, dtype: DType = F16) -> Value:
        word = U16 if dtype is F16 else U32
        bits = self.bytes(start, 1).astype(word)
        for k in range(1, dtype.itemsize):
            bits |= self.bytes(start + k, 1).astype(word) << 8 * k
        return bits.bitcast(dtype).astype(F32)

    def planes(self, start: int, count: int, bits: int, run: int) -> Value:
        """In each run of bytes, the lowest field of every byte comes first, then the next."""
        runs = ops.reshape(self.bytes(start, count), (self.rows.shape[0], count // run, 1, run))
        fields = (runs >> ops.constant([[k] for k in range(0, 8, bits)], U8)) & 2**bits - 1
        return ops.reshape(fields, (self.rows.shape[0], count * 8 // bits))


def _less(codes: Value, offset: int = 0) -> Value:
    return codes.astype(F32) - offset


def _through(table: Sequence[int], codes: Value) -> Value:
    return ops.gather(ops.constant(table, F32), codes)


def _each(scales: Value, count: int) -> Value:
    return repeat_blocks(scales, 1, count, scales.shape[1] * count)


def _five_bits(b: _Blocks, start: int) -> Value:
    return b.planes(start + 4, 16, 4, 16) | b.planes(start, 4, 1, 1) << 4


def _q2_k(b: _Blocks) -> Value:
    scales, floors = (
        b.float(80) * _less(b.bytes(0, 16) & 15),
        b.float(82) * _less(b.bytes(0, 16) >> 4),
    )
    return _each(scales, 16) * _less(b.planes(16, 64, 2, 32)) - _each(floors, 16)


def _q3_k(b: _Blocks) -> Value:
    scales = _less(b.planes(96, 8, 4, 8) | b.planes(104, 4, 2, 4) << 4, 32)
    codes = b.planes(32, 64, 2, 32) | b.planes(0, 32, 1, 32) << 2
    return _each(b.float(108) * scales, 16) * _less(codes, 4)


def _with_six_bit_scales(b: _Blocks, codes: Value) -> Value:
    def factors(unit: Value, first: Value, low: Value) -> Value:
        return _each(unit * _less(ops.concat([first & 63, low | first >> 6 << 4], 1)), 32)

    scales = factors(b.float(0), b.bytes(4, 4), b.bytes(12, 4) & 15)
    return scales * _less(codes) - factors(b.float(2), b.bytes(8, 4), b.bytes(12, 4) >> 4)


def _q6_k(b: _Blocks) -> Value:
    codes = b.planes(0, 128, 4, 64) | b.planes(128, 64, 2, 32) << 4
    return _each(b.float(208) * b.signed(192, 16), 16) * _less(codes, 32)


def _iq4_xs(b: _Blocks) -> Value:
    scales = _less(b.planes(4, 4, 4, 1) | b.planes(2, 2, 2, 1) << 4, 32)
    return _each(b.float(0) * scales, 32) * _through(_NONLINEAR, b.planes(8, 128, 4, 16))


def _tq1_0(b: _Blocks) -> Value:
    """Each byte is a base-3 fraction, whose digits are the codes."""
    runs = ((0, 32, 5), (32, 16, 5), (48, 4, 4))
    shifted = [b.bytes(start, count) * 3**k for start, count, digits in runs for k in range(digits)]
    return b.float(52) * _less(ops.concat(shifted, 1).astype(U16) * 3 >> 8, 1)


def _mxfp4(b: _Blocks) -> Value:
    halves = ops.constant([2.0 ** (exponent - 128) for exponent in range(256)], F32)
    return ops.gather(halves, b.bytes(0, 1)) * _through(_DOUBLED_FLOAT4, b.planes(1, 16, 4, 16))


def _nvfp4(b: _Blocks) -> Value:
    codes = b.bytes(0, 4)
    scales = decode((codes & 127).bitcast(opaque("float8_e4m3fn")))
    # The code for NaN is zero here, or with the sign bit set the number that it would otherwise be.
    scales = ops.where(ops.equal(codes, 127), 0, ops.where(ops.equal(codes, 255), 480, scales))
    return _each(scales * 0.5, 16) * _through(_DOUBLED_FLOAT4, b.planes(4, 32, 4, 8))


# The values and the bytes in a block, and how to read it.
_FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], Value]]] = {
    "q1_0": (128, 18, lambda b: b.float(0) * _less(b.planes(2, 16, 1, 1) << 1, 1)),
    "q2_0": (64, 18, lambda b: b.float(0) * _less(b.planes(2, 16, 2, 1), 1)),
    "q4_0": (32, 18, lambda b: b.float(0) * _less(b.planes(2, 16, 4, 16), 8)),
    "q4_1": (32, 20, lambda b: b.float(0) * _less(b.planes(4, 16, 4, 16)) + b.float(2)),
    "q5_0": (32, 22, lambda b: b.float(0) * _less(_five_bits(b, 2), 16)),
    "q5_1": (32, 24, lambda b: b.float(0) * _less(_five_bits(b, 4)) + b.float(2)),
    "q8_0": (32, 34, lambda b: b.float(0) * b.signed(2, 32)),
    "q8_1": (32, 36, lambda b: b.float(0) * b.signed(4, 32)),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda b: _with_six_bit_scales(b, b.planes(16, 128, 4, 32))),
    "q5_k": (
        256,
        176,
        lambda b: _with_six_bit_scales(b, b.planes(48, 128, 4, 32) | b.planes(16, 32, 1, 32) << 4),
    ),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda b: b.float(0, F32) * b.signed(4, 256)),
    "iq4_nl": (32, 18, lambda b: b.float(0) * _through(_NONLINEAR, b.planes(2, 16, 4, 16))),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda b: b.float(64) * _less(b.planes(0, 64, 2, 32), 1)),
    "mxfp4": (32, 17, _mxfp4),
    "nvfp4": (64, 36, _nvfp4),
}
FORMATS = {f"gguf:{name}": layout for name, layout in _FORMATS.items()}


@converts("DequantizePacked", since=29)
def dequantize_packed(
    x: Value, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Value:
    require(format in FORMATS, f"the format {format!r} is not supported")
    values, size, read = FORMATS[format]
    fits = shape and min(shape) >= 0 and shape[-1] % values == 0
    require(fits, f"the shape {list(shape)} is not made of blocks of {values}")
    count = math.prod(shape) // values
    rows = ops.reshape(ops.require_shape(x, [count * size], "the number of bytes"), (count, size))
    return ops.reshape(read(_Blocks(rows)), shape).astype(dtype_of(output_dtype))

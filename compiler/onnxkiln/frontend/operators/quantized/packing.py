"""Codes of a few bits, packed into words with the least significant bit first."""

from __future__ import annotations

import math

from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.dtypes import U8, U32, U64
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Size

from ...reading.tensors import dtype_of
from ...registry import Static, converts


def bit_fields(words: Value, bits: int) -> Value:
    """Each word along the last axis, split into its fields of `bits` bits, which divides a word."""
    count = 8 * words.dtype.itemsize // bits
    if count == 1:
        return words
    shifts = ops.constant(range(0, count * bits, bits), words.dtype)
    fields = (ops.unsqueeze(words, [-1]) >> shifts) & 2**bits - 1
    return ops.reshape(fields, (*words.shape[:-1], words.shape[-1] * count))


def _powers(base: int, count: int) -> Value:
    return ops.constant([base**k for k in range(count)], U64)


def _digits(x: Value, base: int, count: int) -> Value:
    digits = ops.apply("rem", ops.unsqueeze(x.astype(U64), [-1]) / _powers(base, count), base)
    return ops.reshape(digits, (*x.shape[:-1], x.shape[-1] * count))


def _join(digits: Value, base: int, count: int, numbers: Size) -> Value:
    """`numbers` numbers of `count` digits. Missing digits are zero, and spare ones are dropped."""
    whole = ops.pad_to(digits.astype(U64), -1, numbers * count)
    grouped = ops.reshape(whole, (*digits.shape[:-1], numbers, count))
    return ops.collapse(grouped * _powers(base, count), "add", [-1])


def _layout(bits: int, radix: int, group_size: int) -> tuple[int, int, int]:
    """The codes' base, how many make a group, and the bits that a group takes."""
    if bits:
        require(1 <= bits <= 8 and not (radix or group_size), "give 1 to 8 bits, and no radix")
        return 2**bits, 1, bits
    fits = 2 <= radix <= 256 and 0 < group_size < 63 and radix**group_size < 2**63
    require(fits, "give bits, or a radix and a group_size whose power is under 2**63")
    return radix, group_size, (radix**group_size - 1).bit_length()


@converts("Pack", since=29)
def pack(
    codes: Value,
    *,
    axis: int = -1,
    bits: int = 0,
    radix: int = 0,
    group_size: int = 0,
    output_type: int = 2,
) -> Value:
    base, size, width = _layout(bits, radix, group_size)
    dtype, codes = dtype_of(output_type), ops.move_axis(codes, axis, -1)
    require(dtype in (U8, U32), "words are uint8 or uint32")
    word = 8 * dtype.itemsize
    piece = math.gcd(width, word)
    groups = _join(codes, base, size, sizes.ceil_divide(codes.shape[-1], size))
    count = sizes.ceil_divide(groups.shape[-1] * width, word)
    words = _join(_digits(groups, 2**piece, width // piece), 2**piece, word // piece, count)
    return ops.move_axis(words.astype(dtype), -1, axis)


@converts("Unpack", since=29)
def unpack(
    words: Value,
    count: Static,
    *,
    axis: int = -1,
    bits: int = 0,
    radix: int = 0,
    group_size: int = 0,
) -> Value:
    base, size, width = _layout(bits, radix, group_size)
    require(words.dtype in (U8, U32) and len(count) == 1, "it takes uint8 or uint32, and one count")
    words, word = ops.move_axis(words, axis, -1), 8 * words.dtype.itemsize
    control.check(sizes.less(-1, count[0]), "the count is {0}", count[0])
    length = ops.name_size(count[0])
    groups = sizes.ceil_divide(length, size)
    shape = (*words.shape[:-1], sizes.ceil_divide(groups * width, word))
    piece = math.gcd(width, word)
    pieces = bit_fields(ops.require_shape(words, shape, "the number of words"), piece)
    codes = _join(pieces, 2**piece, width // piece, groups) if piece < width else pieces
    codes = _digits(codes, base, size) if size > 1 else codes
    return ops.move_axis(ops.narrow(codes, -1, 0, length).astype(U8), -1, axis)

"""Weights of 2, 4 or 8 bits with a scale for each block. They stay packed in the artifact."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from onnxkiln_passes.analysis.constants import computed, is_known
from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.dtypes import F32, I32, I64, U8
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.quantization import dequantize_fields, dequantize_nibbles
from onnxkiln_passes.ir.sizes import Shape, Size

from ...reading.narrow_types import decode
from ...registry import converts
from ..quantized.packing import bit_fields
from ..quantized.quantization import repeat_blocks
from . import DOMAIN, plus

_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_NF4 = (
    *(-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
)
_BNB4_LEVELS = ((*_FP4, *(-level for level in _FP4)), _NF4)


def precomputed(x: Value) -> Value:
    """Computed now if it can be, because kernels decode only weights that lie row by row."""
    return ops.constant(computed(x), x.dtype) if is_known(x) else x


def dequantized(
    packed: Value,
    scales: Value,
    zeros: Value | None,
    shape: Shape,
    bits: int,
    block_size: int,
    groups: Value | None = None,
    *,
    for_bytes: bool = False,
) -> Value:
    """A matrix of float32 from rows of whole blocks. With no `block_size`, a row is one block.

    A product of bytes needs it as one node, whatever the bits.
    """
    n, k = shape
    blocks = sizes.ceil_divide(k, block_size) if block_size else 1

    def per_block(x: Value) -> Value:
        return (ops.reshape(x, (n, blocks)) if x.rank else x).astype(F32)

    def per_weight(x: Value) -> Value:
        x = per_block(x)
        if x.rank and groups is not None:
            return ops.gather(x, ops.narrow(groups, 0, 0, k), axis=1)
        return repeat_blocks(x, 1, block_size, k) if x.rank and block_size else x

    def unpacked(rows: Value, held: Size, count: Size) -> Value:
        rows = ops.reshape(rows, (n, sizes.ceil_divide(held * bits, 8)))
        return ops.narrow(bit_fields(rows, bits), 1, 0, count)

    if zeros is not None and zeros.dtype is U8:
        zeros = unpacked(zeros, blocks, blocks)
    if (bits == 4 or for_bytes) and block_size and block_size * bits % 8 == 0 and groups is None:
        rows = ops.reshape(packed, (n, blocks * block_size * bits // 8))
        centers = ops.constant(2 ** (bits - 1), F32) if zeros is None else per_block(zeros)
        decode = dequantize_nibbles if bits == 4 else partial(dequantize_fields, bits=bits)
        return decode(rows, centers, per_block(scales), block=block_size, columns=k)
    centre = 2 ** (bits - 1) if zeros is None else per_weight(zeros)
    levels = unpacked(packed, blocks * block_size or k, k)
    return (levels.astype(F32) - centre) * per_weight(scales)


@converts("MatMulNBits", domain=DOMAIN)
def matmul_n_bits(
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None,
    groups: Value | None,
    bias: Value | None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """`accuracy_level` is a least accuracy, which float32 always meets. Level 4 asks for bytes."""
    require(bits in (2, 4, 8), "bits must be 2, 4 or 8")
    require(not weight_prepacked, "weights that are prepacked for CUDA are not supported")
    if packed.count == 0:
        return plus(ops.full((*a.shape[:-1], n), 0, a.dtype), bias)
    require(block_size > 0, "block_size must be positive")
    for_bytes = accuracy_level == 4 and groups is None
    weights = dequantized(
        packed, scales, zeros, (n, k), bits, block_size, groups, for_bytes=for_bytes
    )
    rounding = {"left_block": block_size} if for_bytes else {}
    return plus(ops.matmul(a, ops.swap_last(weights), **rounding), bias)


@converts("MatMulBnb4", domain=DOMAIN)
def matmul_bnb4(
    a: Value,
    packed: Value,
    scales: Value,
    *,
    k: int,
    n: int,
    block_size: int,
    quant_type: int,
    trans_b: int = 1,
    training_mode: int = 0,
) -> Value:
    """Blocks run on from row to row, and a byte's first code is its upper half."""
    require(quant_type in (0, 1), "quant_type is 0 for FP4 or 1 for NF4")
    require(min(block_size, k, n) > 0, "block_size, K and N must be positive")

    def first(x: Value, count: int) -> Value:
        control.check(sizes.less_equal(count, x.count), "{0} elements must be {1}", x.count, count)
        return ops.narrow(ops.reshape(x, [x.count]), 0, 0, count)

    count, rows = -(-n * k // 2), 1 if k % 2 else n
    pairs = ops.reshape(first(packed, count), (rows, count // rows, 1))
    codes = (precomputed(pairs) >> ops.constant([4, 0], U8)) & 15
    codes = ops.reshape(first(codes, n * k) if k % 2 else codes, (n, k))
    run = math.gcd(k, block_size)
    scales = first(scales, -(-n * k // block_size))
    scales = ops.reshape(repeat_blocks(scales, 0, block_size // run, n * k // run), (n, k // run))
    weights = _level(codes.astype(I32), _BNB4_LEVELS[quant_type])
    weights *= repeat_blocks(precomputed(scales).astype(F32), 1, run, k)
    return ops.matmul(a, ops.swap_last(weights) if trans_b else weights)


def _level(codes: Value, levels: Sequence[float]) -> Value:
    """`levels[codes]` by selects, which vectorise where a gather would not."""
    options = [ops.constant(level, F32) for level in levels]
    for bit in range(len(levels).bit_length() - 1):
        is_clear = ops.equal(codes & 1 << bit, 0)
        options = [ops.where(is_clear, *pair) for pair in zip(options[::2], options[1::2])]
    return options[0]


@converts("GatherBlockQuantized", domain=DOMAIN)
def gather_block_quantized(
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    axis, centre = ops.normalize_axis(quantize_axis, table.rank), 0
    if table.dtype is U8:
        require(bits in (2, 4, 8), "bits must be 2, 4 or 8")
        table, centre = bit_fields(table, bits), 2 ** (bits - 1)
        if zeros is not None:
            zeros = ops.narrow(bit_fields(zeros, bits), -1, 0, scales.shape[-1])

    def per_weight(per_block: Value) -> Value:
        per_block = decode(per_block).astype(F32)
        return (
            repeat_blocks(per_block, axis, block_size, table.shape[axis])
            if block_size
            else per_block
        )

    levels = decode(table).astype(F32) - (centre if zeros is None else per_weight(zeros))
    # An index that is out of range gives zeros.
    along = ops.normalize_axis(gather_axis, table.rank)
    size, indices = ops.from_size(table.shape[along]), indices.astype(I64)
    inside = (-size <= indices) & (indices < size)
    rows = ops.gather(levels * per_weight(scales), ops.where(inside, indices, 0), axis=along)
    inside = ops.reshape(inside, (*inside.shape, *[1] * (table.rank - along - 1)))
    return ops.demote(ops.where(inside, rows, 0), scales.dtype)

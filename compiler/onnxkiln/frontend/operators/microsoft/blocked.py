"""Weights of 2, 4 or 8 bits with a scale for each block. They stay packed in the artifact."""

from __future__ import annotations

from onnxkiln_passes.ir import ops, sizes
from onnxkiln_passes.ir.dtypes import F32, I64, U8
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value

from ...narrow_types import decode
from ...registry import converts
from ..packing import bit_fields
from ..quantization import repeat_blocks
from . import DOMAIN, plus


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
    """`accuracy_level` is a least accuracy, which float32 always meets."""
    require(bits in (2, 4, 8), "bits must be 2, 4 or 8")
    require(not weight_prepacked, "weights that are prepacked for CUDA are not supported")
    if packed.count == 0:
        return plus(ops.full((*a.shape[:-1], n), 0, a.dtype), bias)
    blocks = sizes.ceil_divide(k, block_size)

    def per_weight(per_block: Value) -> Value:
        per_block = ops.reshape(per_block, (n, blocks)).astype(F32)
        if groups is None:
            return repeat_blocks(per_block, 1, block_size, k)
        return ops.gather(per_block, ops.narrow(groups, 0, 0, k), axis=1)

    def unpacked(rows: Value, count: sizes.Size) -> Value:
        return ops.narrow(bit_fields(ops.reshape(rows, (n, rows.count // n)), bits), 1, 0, count)

    packed = ops.reshape(packed, (n, blocks * block_size * bits // 8))
    if zeros is not None and zeros.dtype is U8:
        zeros = unpacked(ops.reshape(zeros, (n, sizes.ceil_divide(blocks * bits, 8))), blocks)
    centre = 2 ** (bits - 1) if zeros is None else per_weight(zeros)
    weights = (unpacked(packed, k).astype(F32) - centre) * per_weight(scales)
    return plus(ops.demote(ops.matmul(ops.widen(a), ops.swap_last(weights)), a.dtype), bias)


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

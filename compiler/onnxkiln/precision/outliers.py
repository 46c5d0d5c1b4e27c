"""Moves the scales of a product's outlier channels from its activations into its weights.

A row is rounded to integers in steps that its largest channels decide, so a few large ones cost
all the others their low bits. The scales are powers of two and bound nothing: an input unlike the
samples is only rounded a little less well.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxkiln.codegen.kernel import Kernel
from onnxkiln_passes.ir import ops, primitives
from onnxkiln_passes.ir.builder import building
from onnxkiln_passes.ir.dtypes import F32, Array
from onnxkiln_passes.ir.graph import Block, Function, Node, Type, Value
from onnxkiln_passes.ir.kinds import is_anchor, viewed

_MOST_ROWS = 256  # That are looked at in one call.
_LARGEST_SCALE = 32
_PRIOR_ROWS = 4  # Of even channels, so that chance in a few rows is not taken for outliers.
LEAST_GAIN = 1.08


class Scales(NamedTuple):
    """Constants, one for each channel, whose product is 1."""

    activations: Value
    weights: Value

    @classmethod
    def of(cls, weights: Array) -> Scales:
        type_ = Type(F32, weights.shape)
        return cls(Value(type_, data=1 / weights), Value(type_, data=weights))


def channels_of(kernel: Kernel) -> int | None:
    """Of the kernel's first anchor, if that is a float32 product by constant weights."""
    match kernel.anchors:
        case [Node(primitives.matmul | primitives.conv, [x, w], attrs), *_] if x.dtype is F32:
            is_dense = attrs.get("groups", 1) == 1 and kernel.is_constant(w)
            return x.shape[-1] if is_dense and isinstance(x.shape[-1], int) else None
    return None


def activations_of(kernel: Kernel) -> Value | None:
    """The model's value that holds the rows of that product, if one does."""
    if not channels_of(kernel):
        return None
    arguments = dict(zip(kernel.body.params, kernel.arguments))
    return arguments.get(viewed(kernel.anchors[0].operands[0]))


def energy_shares(activations: Array, channels: int) -> Array:
    """Each channel's share of a row's squared length, summed over some rows."""
    rows = activations.reshape(-1, channels)
    squares = np.square(rows[:: 1 + len(rows) // _MOST_ROWS], dtype=np.float64)
    totals = squares.sum(axis=1, keepdims=True)
    usable = (np.isfinite(totals) & (totals > 0))[:, 0]
    return np.asarray((squares[usable] / totals[usable]).sum(axis=0))


def weight_scales(energies: Array) -> tuple[Array, float]:
    """And by what factor they should lower the error. No channel is scaled up."""
    energies = energies + _PRIOR_ROWS / len(energies)
    magnitudes = np.sqrt(energies)
    excess = np.clip(magnitudes / magnitudes.mean(), 1, _LARGEST_SCALE**2)
    scales = np.exp2(np.rint(np.log2(excess) / 2))
    # The error goes by the length of a row times that of a column.
    after = (energies / scales**2).sum() * np.square(scales).mean()
    return scales.astype(np.float32), float(np.sqrt(energies.sum() / after))


def rescale(region: Block, operands: Sequence[Value], scales: Scales) -> list[Value]:
    """Changes a kernel's own region, and returns its new operands."""
    position, anchor = next((k, node) for k, node in enumerate(region.nodes) if is_anchor(node))
    (x, w), (down, up) = anchor.operands, (Value(each.type) for each in scales)
    region.params += (down, up)
    with building(Function(), added := list[Node]()):
        anchor.use([x * down, w * ops.reshape(up, shape=(*up.shape, 1))])
    region.nodes[position:position] = added
    return [*operands, *scales]

"""Random operators. Each element is a hash of its position and of a key that the runtime draws."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

from onnxkiln_passes.ir import control, ops
from onnxkiln_passes.ir.dtypes import BOOL, F32, F64, I64, U32, DType
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Shape, product

from ...reading.tensors import dtype_of
from ...registry import converts
from ..tensors.cast import cast

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_ROUNDS = 13  # The fewest that pass BigCrush.


def threefry(key: Sequence[Value], a: Value, b: Value) -> tuple[Value, Value]:
    """Threefry-2x32, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"."""
    keys = (*key, key[0] ^ key[1] ^ 0x1BD11BDA)
    a, b = a + keys[0], b + keys[1]
    for round_ in range(_ROUNDS):
        turn = _ROTATIONS[round_ % 8]
        a = a + b
        b = (b << turn | b >> 32 - turn) ^ a
        if round_ % 4 == 3:
            step = round_ // 4 + 1
            a, b = a + keys[step % 3], b + (keys[(step + 1) % 3] + step)
    return a, b


def _draw(shape: Shape, seed: float | None) -> tuple[Value, Value]:
    """Two independent float32 tensors, uniform in [0, 1), and new each time that they are made."""
    bits = None if seed is None else int.from_bytes(struct.pack("<d", seed), "little")
    (key,) = control.host("random_key", [], [(U32, [2])], {"seed": bits})
    position = ops.reshape(ops.iota([product(shape)]), shape)
    halves = [ops.reshape(ops.narrow(key, 0, half, 1), ()) for half in (0, 1)]
    a, b = threefry(halves, position.astype(U32), (position >> 32).astype(U32))
    return (a >> 8).astype(F32) * 2.0**-24, (b >> 8).astype(F32) * 2.0**-24


def _uniform(shape: Shape, seed: float | None, dtype: DType = F32) -> Value:
    coarse, fine = _draw(shape, seed)
    return coarse.astype(F64) + fine.astype(F64) * 2.0**-24 if dtype is F64 else coarse


@converts("RandomUniform")
def random_uniform(
    *, shape: Shape, dtype: int = 1, low: float = 0, high: float = 1, seed: float | None = None
) -> Value:
    return random_uniform_like(ops.full(shape, 0, dtype_of(dtype)), low=low, high=high, seed=seed)


@converts("RandomUniformLike")
def random_uniform_like(
    x: Value, *, dtype: int = 0, low: float = 0, high: float = 1, seed: float | None = None
) -> Value:
    result = dtype_of(dtype) if dtype else x.dtype
    return (_uniform(x.shape, seed, result) * (high - low) + low).astype(result)


@converts("RandomNormal")
def random_normal(
    *, shape: Shape, dtype: int = 1, mean: float = 0, scale: float = 1, seed: float | None = None
) -> Value:
    like = ops.full(shape, 0, dtype_of(dtype))
    return random_normal_like(like, mean=mean, scale=scale, seed=seed)


@converts("RandomNormalLike")
def random_normal_like(
    x: Value, *, dtype: int = 0, mean: float = 0, scale: float = 1, seed: float | None = None
) -> Value:
    radius, angle = _draw(x.shape, seed)  # The Box-Muller transform.
    normal = ops.sqrt(ops.log(1 - radius) * -2) * ops.apply("cos", angle * math.tau)
    result = dtype_of(dtype) if dtype else x.dtype
    return (normal.astype(F64 if result is F64 else F32) * scale + mean).astype(result)


@converts("Bernoulli", since=15)
def bernoulli(chance: Value, *, dtype: int = 0, seed: float | None = None) -> Value:
    hit = _uniform(chance.shape, seed, chance.dtype) < ops.widen(chance)
    return cast(hit, dtype_of(dtype) if dtype else chance.dtype)


@converts("Multinomial", since=7)
def multinomial(
    logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Value:
    require(logits.rank == 2, "the input must be [batch, classes]")
    logits = logits.astype(F64)
    bounds = ops.cumulate(ops.exp(logits - ops.reduce(logits, "max", [1])), "add", 1)
    total = ops.narrow(bounds, 1, logits.shape[1] - 1, 1)
    points = _uniform((logits.shape[0], sample_size), seed, F64) * total
    passed = ops.unsqueeze(bounds, [1]) <= ops.unsqueeze(points, [2])
    return ops.collapse(passed.astype(I64), "add", [2]).astype(dtype_of(dtype))


@converts("Dropout", since=7)
def dropout_with_mask_of_numbers(x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    return x, ops.full(x.shape, 1, x.dtype)


@converts("Dropout", since=10)
def dropout_for_inference(x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    return x, ops.full(x.shape, 1, BOOL)


@converts("Dropout", since=12)
def dropout(
    x: Value, ratio: Value | None, training: Value | None, *, seed: int | None = None
) -> tuple[Value, Value]:
    if training is None or (training.data is not None and not training.data.any()):
        return dropout_for_inference(x)
    ratio = ops.constant(0.5, F32) if ratio is None else ops.reshape(cast(ratio, F32), ())
    ratio = ops.where(ops.reshape(training, ()), ratio, 0)
    keep = _uniform(x.shape, seed) >= ratio
    wide = cast(x, F64 if x.dtype is F64 else F32)
    return cast(wide * (keep.astype(F32) / (1 - ratio)).astype(wide.dtype), x.dtype), keep

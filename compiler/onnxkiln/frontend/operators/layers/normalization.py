"""Softmax and the normalisations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from onnxkiln_passes.ir import composites, ops
from onnxkiln_passes.ir.dtypes import F64
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value

from ...reading.tensors import dtype_of
from ...registry import Site, converts
from ..indices import along, ramp
from ..tensors.arithmetic import like
from ..tensors.reductions import arg_extreme, sum_over
from ..tensors.shapes import flatten


def softmax(x: Value, *, axis: int = -1) -> Value:
    return ops.widened(composites.softmax, x, axis=ops.normalize_axis(axis, x.rank))


def log_softmax(x: Value, *, axis: int = -1) -> Value:
    return ops.widened(composites.log_softmax, x, axis=ops.normalize_axis(axis, x.rank))


def hardmax(x: Value, *, axis: int = -1) -> Value:
    axis = ops.normalize_axis(axis, x.rank)
    places = ramp(x.shape[axis], axis, x.rank)
    return ops.equal(places, arg_extreme("max", x, axis=axis)).astype(x.dtype)


def _as_matrix(normalize: Callable[..., Value], x: Value, *, axis: int = 1) -> Value:
    """Before opset 13, all the axes from `axis` on count as one."""
    if axis in (-1, x.rank - 1):
        return normalize(x)
    return ops.reshape(normalize(flatten(x, axis=axis)), x.shape)


_BY_AXIS = {"Softmax": softmax, "LogSoftmax": log_softmax, "Hardmax": hardmax}
for _op_type, _function in _BY_AXIS.items():
    converts(_op_type)(partial(_as_matrix, _function))
    converts(_op_type, since=13)(_function)


def _affine(x: Value, scale: Value, bias: Value | None) -> Value:
    scaled = x * ops.widen(scale).astype(x.dtype)
    return scaled if bias is None else scaled + ops.widen(bias).astype(x.dtype)


def _per_channel(x: Value, *vectors: Value) -> list[Value]:
    return [along(vector, min(1, x.rank - 1), x.rank) for vector in vectors]


def _stashed(x: Value, stash_type: int) -> Value:
    return x.astype(F64) if dtype_of(stash_type) is F64 else ops.widen(x)


def _variance(x: Value, axes: Sequence[int]) -> Value:
    centred = x - ops.mean(x, axes)
    return ops.mean(centred * centred, axes)


def inverse_rms(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return 1 / ops.sqrt(ops.mean(x * x, axes) + epsilon)


@converts("BatchNormalization")
def batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    node: Site,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Value, ...]:
    wide, outputs = ops.widen(x), []
    statistics = [ops.widen(v).astype(wide.dtype) for v in (scale, bias, mean, variance)]
    gain, shift, centre, spread = _per_channel(x, *statistics) if spatial else statistics
    # Before opset 14, only its further outputs say that a node is training.
    trains = training_mode if node.opset >= 14 else any(node.outputs[1:])
    if trains:
        axes = [0, *range(2, x.rank)] if spatial else [0]
        batch = ops.mean(wide, axes), _variance(wide, axes)
        for given, before, now in zip((mean, variance), (centre, spread), batch):
            updated = ops.reshape(before * momentum + now * (1 - momentum), given.shape)
            outputs.append(like(updated, given))
        centre, spread = batch
        # The saved variance is the inverse of the deviation, as in ONNX Runtime and cuDNN.
        for saved in (centre, 1 / ops.sqrt(spread + epsilon)):
            outputs.append(like(ops.reshape(saved, mean.shape), mean))
    gain = gain / ops.sqrt(spread + epsilon)
    return like(wide * gain + (shift - centre * gain), x), *outputs


@converts("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    normal = composites.layer_norm(ops.widen(x), axes=tuple(range(2, x.rank)), epsilon=epsilon)
    return like(_affine(normal, *_per_channel(x, scale, bias)), x)


@converts("GroupNormalization")
def group_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    node: Site,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    batch, channels, *space = x.shape
    groups = ops.reshape(
        _stashed(x, stash_type), [batch, num_groups, channels // num_groups, *space]
    )
    normal = composites.layer_norm(groups, axes=tuple(range(2, groups.rank)), epsilon=epsilon)
    if node.opset >= 21:  # Earlier, there was one scale and bias for each group.
        normal = ops.reshape(normal, x.shape)
    return like(ops.reshape(_affine(normal, *_per_channel(normal, scale, bias)), x.shape), x)


def _axes_from(axis: int, x: Value) -> tuple[int, ...]:
    return tuple(range(ops.normalize_axis(axis, x.rank), x.rank))


@converts("LayerNormalization")
def layer_normalization(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    node: Site,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, ...]:
    axes, wide = _axes_from(axis, x), _stashed(x, stash_type)
    result = like(_affine(composites.layer_norm(wide, axes=axes, epsilon=epsilon), scale, bias), x)
    if not node.wants(1) and not node.wants(2):
        return (result,)
    mean = ops.mean(wide, axes)
    statistics = mean, inverse_rms(wide - mean, axes, epsilon)
    return result, *(value.astype(dtype_of(stash_type)) for value in statistics)


@converts("RMSNormalization")
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    normal = composites.rms_norm(_stashed(x, stash_type), axes=_axes_from(axis, x), epsilon=epsilon)
    return like(_affine(normal, scale, None), scale)


@converts("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    axes = axes or range(x.rank)
    return (x - ops.mean(x, axes)) / (ops.sqrt(_variance(x, axes)) + epsilon)


@converts("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    require(p in (1, 2), f"p is 1 or 2, not {p}")
    norm = sum_over(abs(x), [axis]) if p == 1 else ops.sqrt(sum_over(x * x, [axis]))
    return ops.where(ops.equal(norm, 0), 0, x / norm)


@converts("LRN")
def lrn(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    squares = ops.pad_axis(x * x, 1, (size - 1) // 2, size // 2)
    sums = ops.collapse(ops.window(squares, 1, size), "add", [-1])
    return x / ops.apply("pow", sums * (alpha / size) + bias, beta)

"""Operators that change a tensor's shape or the order of its axes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.builder import current
from onnxkiln_passes.ir.control import Span
from onnxkiln_passes.ir.dtypes import I64
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.primitives import put
from onnxkiln_passes.ir.sizes import Shape, Size

from ...control.flow import Choice, Results, either
from ...registry import Static, converts
from ...values.containers import flat
from ...values.unranked import Outlines, Tensor, Unranked, merged
from ..indices import checked_size, from_data, known, marks, pick, shortened

# A squeeze forks on each free size, which keeps them all known, only if they are this few.
_MOST_FORKED_AXES = 2


@converts("Reshape")
def reshape(x: Value, shape: Static, *, allowzero: int = 0) -> Value:
    require(shape.count(-1) <= 1, "only one size may be -1")
    target: list[Size] = []
    inferred: list[Size] = []  # Whether each size is -1.
    for axis, size in enumerate(shape):
        # A size that is worked out from other shapes means itself, even when it is zero.
        special = isinstance(size, int) or from_data(size)
        inferred.append(sizes.equal(size, -1) if special else 0)
        if special and not allowzero and (size == 0 or axis < x.rank):
            require(axis < x.rank, f"size {axis} copies an axis that {x.type} lacks")
            size = size + sizes.equal(size, 0) * x.shape[axis]
        target.append(checked_size(size + 2 * inferred[-1]))
    if any(flag != 0 for flag in inferred):
        others = sizes.product(target)
        require(others != 0, "-1 is ambiguous beside a size of zero")
        rest = x.count // others
        target = [sizes.select(flag, rest, size) for flag, size in zip(inferred, target)]
    return ops.reshape(x, [shortened(size) for size in target])


@converts("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    require(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for {x.rank} axes")
    return ops.reshape(x, [sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])])


def without_axes(x: Value, axes: Shape) -> Value:
    if (numbers := known(axes)) is not None:
        return ops.squeeze(x, numbers)
    dropped = marks(axes, x.rank)
    kept_before = [k - sizes.total(dropped[:k]) for k in range(x.rank)]
    # Kept axis `k` is the last one that has at most `k` kept axes before it.
    places = [
        sizes.total(sizes.less(before, k + 1) for before in kept_before) - 1
        for k in range(x.rank - len(axes))
    ]
    return ops.reshape(x, [pick(x.shape, place) for place in places])


@converts("Squeeze")
def squeeze_1(x: Value, *, axes: Shape = ()) -> Tensor | Choice:
    return squeeze(x, axes)


@converts("Squeeze", since=13)
def squeeze(x: Value, axes: Static = ()) -> Tensor | Choice:
    if axes:
        return without_axes(x, axes)

    if sum(_is_free(sizes.equal(size, 1)) for size in x.shape) > _MOST_FORKED_AXES:
        return _without_ones(x)

    def from_axis(axis: int, *ones: int) -> Results:
        if axis == x.rank:
            return [ops.squeeze(x, ones)]
        rest = partial(from_axis, axis + 1, *ones)
        return either(sizes.equal(x.shape[axis], 1), partial(rest, axis), rest)

    return Choice({1: partial(from_axis, 0)})


def _without_ones(x: Value) -> Unranked:
    outlines: Outlines = ((),)
    for size in x.shape:
        is_one = sizes.equal(size, 1)
        kept = [(*outline, size) for outline in outlines if is_one != 1]
        outlines = merged([*kept, *(outline for outline in outlines if is_one != 0)])
    shape = ops.constant(x.shape, I64)
    spans = [Span(shape, axis, 1 - sizes.equal(size, 1)) for axis, size in enumerate(x.shape)]
    rank = ops.name_size(sizes.total(span.length for span in spans))
    return Unranked(flat(x), control.splice(spans, (rank,)), outlines)


@converts("Unsqueeze")
def unsqueeze_1(x: Value, *, axes: Shape) -> Value:
    return unsqueeze(x, axes)


@converts("Unsqueeze", since=13)
def unsqueeze(x: Value, axes: Static) -> Value:
    if (numbers := known(axes)) is not None:
        return ops.unsqueeze(x, numbers)
    new = marks(axes, x.rank + len(axes))
    places = [sizes.select(mark, x.rank, k - sizes.total(new[:k])) for k, mark in enumerate(new)]
    return ops.reshape(x, [pick((*x.shape, 1), place) for place in places])


@converts("Transpose")
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return ops.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@converts("Expand")
def expand(x: Value, shape: Static) -> Value:
    return ops.expand(x, [checked_size(size) for size in shape])


@converts("Tile")
def tile(x: Value, repeats: Static) -> Value:
    require(len(repeats) == x.rank, f"there are {len(repeats)} repeats for {x.rank} axes")
    pairs = [(checked_size(times), size) for times, size in zip(repeats, x.shape)]
    spaced = ops.unsqueeze(x, range(0, 2 * x.rank, 2))
    copies = ops.expand(spaced, [size for pair in pairs for size in pair])
    return ops.reshape(copies, [times * size for times, size in pairs])


@converts("Concat")
def concat(*parts: Value, axis: int) -> Value:
    """As in ONNX Runtime, a part that is empty in a run may have any other sizes."""
    # Exporters pass an empty tensor of any rank for "nothing".
    ranks = {x.rank for x in parts if x.count != 0} or {parts[0].rank}
    require(len(ranks) == 1, "the parts differ in rank")
    (rank,) = ranks
    axis = ops.normalize_axis(axis, rank)
    alike = [x for x in parts if x.rank == rank]
    kept = [x for x in alike if x.shape[axis] != 0] or alike[:1]
    for other in range(rank):
        if other != axis:
            kept = _agreeing(kept, other, [sizes.less(0, x.shape[axis]) for x in kept])
    return ops.concat(kept, axis)


def _is_free(size: Size) -> bool:
    return not isinstance(size, int)


def _agreeing(parts: list[Value], axis: int, filled: Sequence[Size]) -> list[Value]:
    """The parts, where those that are not `filled` in a run have the others' size on this axis."""
    first, *others = sorted(dict.fromkeys(x.shape[axis] for x in parts), key=_is_free)
    if not others or all(flag == 1 for flag in filled):
        return parts
    if all(sizes.equal(first, n) != 0 and current().assume_equal(first, n) for n in others):
        return [ops.relabel(x, put(x.shape, axis, first)) for x in parts]
    size = _size_of_filled([x.shape[axis] for x in parts], filled)

    def fitted(x: Value, flag: Size) -> Value:
        if flag == 1 or x.shape[axis] == size:
            return ops.require_shape(x, put(x.shape, axis, size), "a part's size")
        fits = sizes.maximum(sizes.equal(x.shape[axis], size), 1 - flag)
        control.check(fits, "a part's size is {0} but must be {1}", x.shape[axis], size)
        return ops.pad_to(x, axis, size)

    return list(map(fitted, parts, filled))


def _size_of_filled(found: Sequence[Size], filled: Sequence[Size]) -> Size:
    """That of the first part that is filled, or else of the first part."""
    certain = [size for size, flag in zip(found, filled) if flag == 1]
    if certain:
        return min(certain, key=_is_free)
    chosen = found[0]
    for size, flag in reversed(list(zip(found, filled))):
        chosen = chosen if size == chosen else ops.name_size(sizes.select(flag, size, chosen))
    return chosen


def _require_mode(mode: str) -> None:
    require(mode in ("DCR", "CRD"), f"{mode!r} is not a mode")


@converts("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    _require_mode(mode)
    (n, c, h, w), b = x.shape, blocksize
    depth = c // (b * b)
    if mode == "DCR":
        blocks = ops.transpose(ops.reshape(x, [n, b, b, depth, h, w]), [0, 3, 4, 1, 5, 2])
    else:
        blocks = ops.transpose(ops.reshape(x, [n, depth, b, b, h, w]), [0, 1, 4, 2, 5, 3])
    return ops.reshape(blocks, [n, depth, h * b, w * b])


@converts("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    _require_mode(mode)
    (n, c, h, w), b = x.shape, blocksize
    for size in (h, w):
        control.check(sizes.equal(size % b, 0), "{0} is not a multiple of {1}", size, b)
    blocks = ops.reshape(x, [n, c, h // b, b, w // b, b])
    perm = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    return ops.reshape(ops.transpose(blocks, perm), [n, c * b * b, h // b, w // b])

"""Operators that change a tensor's shape or the order of its axes."""

from __future__ import annotations

from collections.abc import Sequence

from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Shape, Size

from ..flow import Arm, Choice
from ..indices import checked_size, from_data, known, marks, pick, shortened
from ..registry import Static, converts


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
def squeeze_1(x: Value, *, axes: Shape = ()) -> Value | Choice:
    return squeeze(x, axes)


@converts("Squeeze", since=13)
def squeeze(x: Value, axes: Static = ()) -> Value | Choice:
    if axes:
        return without_axes(x, axes)

    def arm(ones: Sequence[int], axis: int) -> Arm:
        """Squeezes `ones`, and whichever axes from `axis` on have size one."""
        if axis == x.rank:
            return lambda rest: rest([ops.squeeze(x, ones)])
        return choice(ones, axis).arm

    def choice(ones: Sequence[int], axis: int) -> Choice:
        is_one = sizes.equal(x.shape[axis], 1)
        return Choice(
            is_one,
            lambda rest: arm([*ones, axis], axis + 1)(rest),
            lambda rest: arm(ones, axis + 1)(rest),
        )

    return choice([], 0) if x.rank else x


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
    axis = ops.normalize_axis(axis, max(x.rank for x in parts))
    # Exporters pass an empty tensor of any shape for "nothing".
    fitting = [x for x in parts if x.count != 0]
    if all(x.rank == parts[0].rank and x.shape[axis] != 0 for x in parts if x.count == 0):
        fitting = []
    return ops.concat(fitting or parts, axis)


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

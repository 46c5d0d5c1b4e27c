"""The primitives that an index formula defines. Axes are never negative.

Operands broadcast as in NumPy, but only from a literal size of one. The functions in `ops` settle
sizes that are not provably equal before they call these.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias, TypeVar

from . import expr, scalars, sizes
from .dtypes import I64, DType
from .errors import require
from .expr import Expr, Formula
from .op import Primitive
from .sizes import Shape, Size

Axes: TypeAlias = tuple[int, ...]
Pads: TypeAlias = tuple[tuple[Size, Size], ...]
_T = TypeVar("_T")


def take(items: Sequence[_T], axes: Sequence[int]) -> tuple[_T, ...]:
    return tuple(items[axis] for axis in axes)


def put(items: Sequence[_T], axis: int, item: _T) -> tuple[_T, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def inverse(perm: Sequence[int]) -> Axes:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def common_shape(*shapes: Shape) -> Shape:
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        found = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
        if len(found) > 1:
            require(False, f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
        result.append(found.pop() if found else 1)
    return tuple(result)


def window_count(size: Size, kernel: Size, stride: Size, dilation: Size) -> Size:
    return (size - dilation * (kernel - 1) - 1) // stride + 1


def _sum_type(a: Formula, b: Formula, sums: DType | None) -> DType:
    fits = a.dtype is b.dtype and a.dtype.kind in ("float", "int", "uint")
    require(fits, f"cannot multiply {a.dtype} by {b.dtype}")
    return sums or a.dtype


@Primitive
def iota(*, shape: Shape, axis: int) -> Formula:
    """Each element's own position along `axis`."""
    return Formula(I64, shape, lambda i: expr.const(i[axis], I64))


@Primitive
def elementwise(*operands: Formula, fn: str, to: DType | None = None) -> Formula:
    dtype = scalars.result_type(fn, [x.dtype for x in operands], to)
    shape = common_shape(*(x.shape for x in operands))
    return Formula(dtype, shape, lambda i: expr.apply(fn, *(x[i] for x in operands), to=to))


@Primitive
def reshape(x: Formula, *, shape: Shape) -> Formula:
    return Formula(x.dtype, shape, lambda i: x[sizes.unravel(sizes.ravel(i, shape), x.shape)])


@Primitive
def relabel(x: Formula, *, shape: Shape) -> Formula:
    """`x`, under other names for its sizes. An earlier check or guard makes them equal."""
    require(len(shape) == x.rank, f"cannot relabel {x.rank} axes as {list(shape)}")
    return Formula(x.dtype, shape, lambda i: x[i])


@Primitive
def transpose(x: Formula, *, perm: Axes) -> Formula:
    """Axis `k` of the result is axis `perm[k]` of `x`."""
    require(sorted(perm) == list(range(x.rank)), f"{perm} does not permute {x.rank} axes")
    return Formula(x.dtype, take(x.shape, perm), lambda i: x[take(i, inverse(perm))])


@Primitive
def broadcast(x: Formula, *, shape: Shape) -> Formula:
    """Repeats the axes of size one, even where that size is known only at run time."""
    require(len(shape) >= x.rank, f"cannot broadcast {list(x.shape)} to {list(shape)}")
    lead = len(shape) - x.rank
    steps = [1 if a == b else sizes.less(1, a) for a, b in zip(x.shape, shape[lead:])]
    return Formula(x.dtype, shape, lambda i: x[[j * step for j, step in zip(i[lead:], steps)]])


@Primitive
def slice(x: Formula, *, starts: Shape, steps: Shape, shape: Shape) -> Formula:
    """Reads nothing out of range, which the caller ensures."""
    require(len(starts) == len(steps) == len(shape) == x.rank, f"a slice needs {x.rank} axes")
    return Formula(x.dtype, shape, lambda i: x[[a + j * s for a, j, s in zip(starts, i, steps)]])


def padded(x: Formula, fill: Expr, pads: Pads) -> Formula:
    def element(i: Shape) -> Expr:
        inner = [j - before for j, (before, _) in zip(i, pads)]
        # Spelled per side, so that a side with no padding has no margin to prove.
        margins = [j for j, (before, _) in zip(inner, pads) if before != 0]
        margins += [n - 1 - j for j, n, (_, after) in zip(inner, x.shape, pads) if after != 0]
        return expr.when(margins, x[inner], fill)

    require(len(pads) == x.rank and fill.dtype is x.dtype, "the pads do not fit the operand")
    return Formula(x.dtype, tuple(n + a + b for n, (a, b) in zip(x.shape, pads)), element)


@Primitive
def pad(x: Formula, fill: Formula, *, pads: Pads) -> Formula:
    """`pads` holds (before, after) for each axis. Negative ones crop."""
    require(fill.rank == 0, "the padding value is one number")
    return padded(x, fill[()], pads)


@Primitive
def concat(*parts: Formula, axis: int) -> Formula:
    others = {(x.dtype, put(x.shape, axis, 0)) for x in parts}
    require(len(others) == 1, f"the parts differ outside axis {axis}")

    def element(parts: Sequence[Formula], i: Shape) -> Expr:
        if len(parts) == 1:
            return parts[0][i]
        left, right = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        beyond = i[axis] - sizes.total(x.shape[axis] for x in left)
        return expr.when([beyond], element(right, put(i, axis, beyond)), element(left, i))

    shape = put(parts[0].shape, axis, sizes.total(x.shape[axis] for x in parts))
    return Formula(parts[0].dtype, shape, lambda i: element(parts, i))


@Primitive
def gather(x: Formula, *indices: Formula, axis: int, sites: Sequence[int | None] = ()) -> Formula:
    """NumPy's `x[:, ..., i, j, ...]`, with one tensor of indices for each axis from `axis` on.

    Only the code generator gives `sites`, which has the `Lookup.site` of each.
    """
    require(all(i.dtype.is_integer for i in indices), "indices are integers")
    require(axis + len(indices) <= x.rank, f"too many indices for {x.rank} axes")
    picks = common_shape(*(i.shape for i in indices))
    end = axis + len(picks)

    def element(i: Shape) -> Expr:
        positions = [index[i[axis:end]] for index in indices]
        found = map(expr.lookup, positions, x.shape[axis:], sites or [None] * len(indices))
        # Not `x[...]`, which would drop the check of an index into an axis of size one.
        return x.element((*i[:axis], *found, *i[end:]))

    return Formula(x.dtype, (*x.shape[:axis], *picks, *x.shape[axis + len(indices) :]), element)


def kept_rows(x: Formula, starts: Formula, length: Size, clears: bool) -> Formula:
    """What `write_rows` leaves of `x`."""
    zero = expr.const(0, x.dtype)
    old = padded(x, zero, put([(0, 0)] * 4, 2, (0, length - x.shape[2])))

    def cleared(i: Shape) -> Expr:
        return expr.apply("select", expr.const(i[2], starts.dtype) < starts[i], old[i], zero)

    return Formula(x.dtype, old.shape, cleared) if clears else old


@Primitive
def write_rows(
    x: Formula, rows: Formula, starts: Formula, counts: Formula, *, length: Size, clears: bool
) -> Formula:
    """A cache of [batch, heads, length, size]: `x`, with the first `counts` of `rows` at `starts`.

    Those two are [batch, 1, 1, 1], and the caller keeps them in range. With `clears`, later rows
    are zero, unless the result takes over the memory of `x`.
    """
    fits = x.rank == 4 and (x.dtype, put(x.shape, 2, 0)) == (rows.dtype, put(rows.shape, 2, 0))
    require(fits, f"rows of {list(rows.shape)} do not fit a cache of {list(x.shape)}")
    old, last = kept_rows(x, starts, length, clears), rows.shape[2] - 1

    def element(i: Shape) -> Expr:
        place = expr.const(i[2], starts.dtype) - starts[i]
        row = expr.apply("max", expr.apply("min", place, expr.const(last, place.dtype)), 0)
        new = rows[put(i, 2, expr.lookup(row, rows.shape[2]))]
        is_new = (place >= 0) & (place < counts[i])
        return expr.when([last], expr.apply("select", is_new, new, old[i]), old[i])

    return Formula(x.dtype, old.shape, element)


@Primitive
def window(x: Formula, *, axis: int, size: Size, stride: Size, dilation: Size) -> Formula:
    """`axis` counts the windows, and a new last axis runs along each."""
    shape = (*put(x.shape, axis, window_count(x.shape[axis], size, stride, dilation)), size)
    return Formula(
        x.dtype, shape, lambda i: x[put(i[:-1], axis, i[axis] * stride + i[-1] * dilation)]
    )


@Primitive
def reduce(x: Formula, *, combine: str, axes: Axes) -> Formula:
    """Combines with add, mul, max or min. The axes stay, at size one."""
    scalars.result_type(combine, [x.dtype] * 2)
    require(set(axes) <= set(range(x.rank)), f"{axes} are not among {x.rank} axes")

    def merge(kept: Shape, reduced: Shape) -> Shape:
        return tuple(reduced[axes.index(a)] if a in axes else j for a, j in enumerate(kept))

    return Formula(
        x.dtype,
        merge(x.shape, (1,) * len(axes)),
        lambda i: expr.reduce(combine, take(x.shape, axes), i, lambda r: x[merge(i, r)]),
    )


@Primitive
def matmul(
    a: Formula,
    b: Formula,
    *,
    factors: DType | None = None,
    sums: DType | None = None,
    left_block: int | None = None,
) -> Formula:
    """[..., M, K] by [..., K, N].

    The operands may be rounded to the type `factors` before they are multiplied. The products are
    added in the type `sums`. Both default to the operands' own. With `left_block`, `a` may instead
    be rounded to bytes, with a scale for each run of that many elements.
    """
    fits = min(a.rank, b.rank) >= 2 and a.shape[-1] == b.shape[-2]
    require(fits, f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    dtype = _sum_type(a, b, sums)

    def term(i: Shape, k: Size) -> Expr:
        return a[(*i[:-1], k)].astype(dtype) * b[(*i[:-2], k, i[-1])].astype(dtype)

    shape = (*common_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return Formula(
        dtype, shape, lambda i: expr.reduce("add", a.shape[-1:], i, lambda r: term(i, *r))
    )


@Primitive
def conv(
    x: Formula,
    w: Formula,
    *,
    strides: Axes,
    dilations: Axes,
    pads: Pads,
    groups: int,
    factors: DType | None = None,
    sums: DType | None = None,
) -> Formula:
    """Channels last: `x` is [N, *space, C] and `w` is [*kernel, C / groups, O]."""
    *kernel, depth, width = w.shape
    fits = x.rank == w.rank == len(strides) + 2 == len(dilations) + 2 == len(pads) + 2
    require(
        fits and x.shape[-1] == depth * groups,
        f"weights {list(w.shape)} do not fit {list(x.shape)}",
    )
    require(min(groups, *strides, *dilations) > 0, "groups, strides and dilations are positive")
    require(
        not isinstance(width, int) or width % groups == 0, "the groups do not divide the filters"
    )
    dtype = _sum_type(x, w, sums)
    source = padded(x, expr.const(0, x.dtype), ((0, 0), *pads, (0, 0)))

    def term(i: Shape, r: Shape) -> Expr:
        place = [j * s + k * d for j, s, k, d in zip(i[1:], strides, r, dilations)]
        channel = r[-1] + (0 if groups == 1 else i[-1] // (width // groups) * depth)
        return source[(i[0], *place, channel)].astype(dtype) * w[(*r, i[-1])].astype(dtype)

    shape = (x.shape[0], *map(window_count, source.shape[1:], kernel, strides, dilations), width)
    return Formula(
        dtype, shape, lambda i: expr.reduce("add", w.shape[:-1], i, lambda r: term(i, r))
    )

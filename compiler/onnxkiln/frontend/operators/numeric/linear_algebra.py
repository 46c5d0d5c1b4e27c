"""Matrix products, determinants and inverses."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from onnxkiln_passes.ir import composites, control, ops, sizes
from onnxkiln_passes.ir.dtypes import I16, I32
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Size

from ...registry import converts
from ..indices import ramp
from ..tensors.arithmetic import as_float, like
from ..tensors.reductions import arg_extreme


@converts("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return ops.matmul(a, b)


def _scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else like(as_float(x) * factor, x)


@converts("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Value:
    require(b.rank == 2, f"B must be a matrix, not {b.type}")
    trans_a = trans_a and a.rank > 1
    product = ops.matmul(ops.swap_last(a) if trans_a else a, ops.swap_last(b) if trans_b else b)
    product = _scaled(product, alpha)
    return product if c is None or beta == 0 else product + _scaled(c, beta)


def grouped_product(a: Value, b: Value, choices: Value, groups: Size, bias: Value | None) -> Value:
    """As `composites.grouped_matmul`, in float32 at least, with a row of `bias` for each group."""
    b = ops.reshape(ops.widen(b), (a.shape[1], b.shape[1] // groups * groups))
    product = composites.grouped_matmul(ops.widen(a), b, choices, groups=groups)
    if bias is None:
        return product
    bias = ops.require_shape(bias, (groups, product.shape[1]), "a size of the bias")
    return product + ops.widen(ops.gather(bias, choices))


class _Labelled(NamedTuple):
    """A tensor with a letter for each axis. The axes of an ellipsis have numbers instead."""

    value: Value
    labels: Sequence[str]

    def ordered(self, labels: Sequence[str]) -> Value:
        return ops.transpose(self.value, [self.labels.index(label) for label in labels])

    def summed_except(self, needed: Collection[str]) -> _Labelled:
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        value = ops.collapse(self.value, "add", axes)
        return _Labelled(value, [label for label in self.labels if label in needed])


def _labels(term: str, rank: int) -> list[str]:
    before, dots, after = term.partition("...")
    hidden = rank - len(before) - len(after)
    fits = hidden == 0 or (dots and hidden > 0)
    require(fits and all(map(str.isalpha, before + after)), f"{term!r} does not fit {rank} axes")
    return [*before, *map(str, range(-hidden, 0)), *after]


def _diagonal(x: Value, labels: Sequence[str]) -> _Labelled:
    distinct = list(dict.fromkeys(labels))
    if len(distinct) < len(labels):
        x = ops.require_shape(x, [x.shape[labels.index(label)] for label in labels])
        places = [
            ramp(n, distinct.index(label), len(distinct)) for n, label in zip(x.shape, labels)
        ]
        x = ops.gather(x, *places)
    return _Labelled(x, distinct)


def _contract(a: _Labelled, b: _Labelled, needed: Collection[str]) -> _Labelled:
    a, b = a.summed_except({*needed, *b.labels}), b.summed_except({*needed, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows, columns = ([k for k in x.labels if k not in (*batch, *inner)] for x in (a, b))
    left, right = a.ordered([*batch, *rows, *inner]), b.ordered([*batch, *inner, *columns])
    n, split = len(batch), len(batch) + len(rows)
    row_shape, column_shape = left.shape[n:split], right.shape[n + len(inner) :]
    labels = [*batch, *rows, *columns]
    if not inner:
        left = ops.unsqueeze(left, range(split, split + len(columns)))
        return _Labelled(left * ops.unsqueeze(right, range(n, split)), labels)
    # Summed axes broadcast too.
    left = ops.expand(left, right.shape[n : n + len(inner)])
    right = ops.expand(right, [*left.shape[split:], *column_shape])
    depth = sizes.product(left.shape[split:])
    product = ops.matmul(
        ops.reshape(left, [*left.shape[:n], sizes.product(row_shape), depth]),
        ops.reshape(right, [*right.shape[:n], depth, sizes.product(column_shape)]),
    )
    return _Labelled(ops.reshape(product, [*product.shape[:n], *row_shape, *column_shape]), labels)


@converts("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    require(len(terms) == len(operands), f"{equation!r} does not fit {len(operands)} inputs")
    labels = [_labels(term, x.rank) for term, x in zip(terms, operands)]
    every = [label for own in labels for label in own]
    if not arrow:
        output = "..." + "".join(sorted(k for k in every if k.isalpha() and every.count(k) == 1))
    hidden = len({k for k in every if not k.isalpha()}) if "..." in output else 0
    wanted = _labels(output, len(output.replace("...", "")) + hidden)
    require(set(wanted) <= set(every), f"{equation!r} has an output that no input has")
    wide = [x.astype(I32) if x.dtype is I16 else x for x in operands]
    result, *others = map(_diagonal, wide, labels)
    for k, other in enumerate(others, 1):
        result = _contract(result, other, {*wanted, *(j for x in others[k:] for j in x.labels)})
    return result.summed_except(wanted).ordered(wanted).astype(operands[0].dtype)


def _square(x: Value) -> Value:
    require(x.rank >= 2, f"expected matrices, not {x.type}")
    return ops.require_shape(ops.widen(x), [*x.shape[:-1], x.shape[-2]], "a size of the matrix")


def _pivoted(matrix: Value, k: Size) -> tuple[Value, Value]:
    """With column `k`'s largest element from row `k` on moved there, and whether it already was."""
    rows, here = ramp(matrix.shape[-2], matrix.rank - 2, matrix.rank), ops.from_size(k)
    column = abs(ops.narrow(matrix, -1, k, 1))
    best = arg_extreme("max", ops.where(rows < here, -1, column), axis=-2)
    swapped = ops.where(ops.equal(rows, here), best, ops.where(ops.equal(rows, best), here, rows))
    matrix = ops.take_along_axis(matrix, ops.expand(swapped, matrix.shape), -2)
    return matrix, ops.equal(best, here)


@converts("Det")
def det(x: Value) -> Value:
    """Gaussian elimination, with the largest pivot in each column."""

    def eliminate(k: Size, matrix: Value, product: Value) -> control.Iteration:
        matrix, unmoved = _pivoted(matrix, k)
        row = ops.narrow(matrix, -2, k, 1)
        pivot = ops.narrow(row, -1, k, 1)
        factors = ops.narrow(matrix, -1, k, 1) / ops.where(ops.equal(pivot, 0), 1, pivot)
        signed = ops.where(unmoved, pivot, -pivot)
        return control.Iteration([matrix - factors * row, product * signed])

    square = _square(x)
    *batch, order, _ = square.shape
    _, product = control.loop(order, [square, ops.full([*batch, 1, 1], 1, square.dtype)], eliminate)
    return like(ops.squeeze(product, [-2, -1]), x)


@converts("Inverse", domain="com.microsoft")
def inverse(x: Value) -> Value:
    """Gauss-Jordan elimination, with the identity beside the matrix."""
    square = _square(x)
    order = square.shape[-1]
    rows = ramp(order, 0, 2)
    identity = ops.expand(ops.equal(rows, ramp(order)).astype(square.dtype), square.shape)

    def eliminate(k: Size, both: Value) -> control.Iteration:
        both, _ = _pivoted(both, k)
        row = ops.narrow(both, -2, k, 1)
        row /= ops.narrow(row, -1, k, 1)
        others = both - ops.narrow(both, -1, k, 1) * row
        return control.Iteration([ops.where(ops.equal(rows, ops.from_size(k)), row, others)])

    (both,) = control.loop(order, [ops.concat([square, identity], -1)], eliminate)
    return like(ops.narrow(both, -1, order, order), x)

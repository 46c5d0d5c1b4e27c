"""Scalar functions that only the code generator uses."""

from __future__ import annotations

from onnxkiln_passes.ir.dtypes import DType
from onnxkiln_passes.ir.expr import Apply, Expr


class Raw(Apply):
    """A function that maps straight to TIR, with none of its corner cases handled.

    Beside the scalar table there are `multiply_add`, and functions of an int32 that holds two
    int16 or four bytes:

    - `dot_pairs` and `add_pairs`, and `widen_pair`, which makes a pair from two int8;
    - `dot_bytes`, which gives a pair of sums, and `add_dot_bytes`, which adds all four products
      to its first operand. The left bytes are unsigned on x86, and the others signed.
    """

    def rebuild(self, *parts: object) -> Expr:
        return type(self)(*parts)


class Patched(Raw):
    """Of `(rare, usual, x)`: `usual`, or where `rare` holds, the C library's function of `x`."""


def raw(name: str, *operands: Expr, dtype: DType | None = None) -> Expr:
    return Raw(name, dtype or operands[-1].dtype, operands)


def multiply_add(a: Expr, b: Expr, total: Expr) -> Expr:
    return raw("multiply_add", a, b, total) if total.dtype.is_float else total + a * b

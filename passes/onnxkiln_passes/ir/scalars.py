"""The table of scalar functions: what each means on NumPy arrays, and on symbolic sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from . import sizes
from .dtypes import BF16, BOOL, F32, I16, I32, I64, Array, DType
from .errors import require
from .sizes import Size


class NotConstantError(Exception):
    """The value depends on symbolic sizes in a way that no size expresses."""


@dataclass(frozen=True)
class Scalar:
    numpy: Callable[..., Any]
    arity: int = 1
    kinds: str = "float"  # The kinds of operand that it takes.
    compares: bool = False
    symbolic: Callable[..., Size] | None = None


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - _remainder(a, b)) // b


def _remainder(a: Array, b: Array) -> Any:
    require(a.dtype.kind == "f" or np.all(b) or not a.size, "integer division by zero")
    return np.fmod(a, b)


def _divide_sizes(a: Size, b: Size) -> Size:
    if b == 0 or not sizes.at_most(0, b):
        raise NotConstantError
    return sizes.maximum(a, 0) // b - sizes.maximum(-a, 0) // b


def _erf(x: Array) -> Any:
    return np.vectorize(math.erf, [x.dtype])(x)


_NUMBER, _BITS, _ANY = "float int uint", "bool int uint", "float int uint bool"

# Integers wrap, `div` and `rem` truncate, `max` and `min` keep NaN, `round` goes to even, and a
# shift by the width or more shifts every bit out. `center` is a byte less its zero point, as int16.
SCALARS: dict[str, Scalar] = {
    "add": Scalar(np.add, 2, _NUMBER, symbolic=operator.add),
    "sub": Scalar(np.subtract, 2, _NUMBER, symbolic=operator.sub),
    "mul": Scalar(np.multiply, 2, _NUMBER, symbolic=operator.mul),
    "div": Scalar(_divide, 2, _NUMBER, symbolic=_divide_sizes),
    "rem": Scalar(_remainder, 2, _NUMBER, symbolic=lambda a, b: a - b * _divide_sizes(a, b)),
    "max": Scalar(np.maximum, 2, _ANY, symbolic=sizes.maximum),
    "min": Scalar(np.minimum, 2, _ANY, symbolic=sizes.minimum),
    "neg": Scalar(np.negative, 1, _NUMBER, symbolic=operator.neg),
    "abs": Scalar(np.abs, 1, _NUMBER, symbolic=lambda a: sizes.maximum(a, -a)),
    "equal": Scalar(np.equal, 2, _ANY, True, sizes.equal),
    "less": Scalar(np.less, 2, _NUMBER, True, sizes.less),
    "less_equal": Scalar(np.less_equal, 2, _NUMBER, True, sizes.less_equal),
    "isnan": Scalar(np.isnan, compares=True),
    "and": Scalar(np.bitwise_and, 2, _BITS, symbolic=sizes.minimum),
    "or": Scalar(np.bitwise_or, 2, _BITS, symbolic=sizes.maximum),
    "xor": Scalar(np.bitwise_xor, 2, _BITS, symbolic=lambda a, b: 1 - sizes.equal(a, b)),
    "not": Scalar(np.invert, 1, _BITS, symbolic=lambda a: 1 - a),
    "shift_left": Scalar(np.left_shift, 2, "int uint"),
    "shift_right": Scalar(np.right_shift, 2, "int uint"),
    "select": Scalar(np.where, 3, f"{_ANY} half opaque", symbolic=sizes.select),
    "center": Scalar(lambda q, zero: q.astype(np.int16) - zero, 2, "int uint"),
    "pow": Scalar(np.power, 2),
    "atan2": Scalar(np.arctan2, 2),
    "round": Scalar(np.rint),
    "erf": Scalar(_erf),
    "normal_cdf": Scalar(lambda x: np.vectorize(math.erfc, [x.dtype])(x * -math.sqrt(0.5)) / 2),
    "sigmoid": Scalar(lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))),
    **{
        name: Scalar(getattr(np, name))
        for names in (
            "floor ceil sqrt exp expm1 log log1p sin cos tan sinh cosh tanh",
            "asin acos atan asinh acosh atanh",
        )
        for name in names.split()
    },
}

# These take the result's type as an attribute. `demote` is a cast to a half type that the
# compiler may leave out, because it only stands for "the model holds this value in 16 bits".
CONVERSIONS = ("cast", "demote", "bitcast")


def result_type(name: str, operands: Sequence[DType], to: DType | None = None) -> DType:
    if name in CONVERSIONS:
        assert to is not None
        (source,) = operands
        if name == "bitcast":
            fits = source.itemsize == to.itemsize and BOOL not in (source, to)
        else:
            fits = "opaque" not in (source.kind, to.kind)
        require(fits, f"cannot {name} {source} to {to}")
        return to
    scalar = SCALARS[name]
    require(len(operands) == scalar.arity, f"{name} takes {scalar.arity} operands")
    if name == "select":
        require(operands[0] is BOOL, f"a condition is bool, not {operands[0]}")
        operands = operands[1:]
    fits = len(set(operands)) == 1 and operands[0].kind in scalar.kinds.split()
    require(fits, f"{name} does not take {', '.join(map(str, operands))}")
    if name == "center":
        require(operands[0].itemsize == 1, f"center takes bytes, not {operands[0]}")
        return I16
    return BOOL if scalar.compares else operands[0]


def convert(x: Array, source: DType, to: DType) -> Array:
    """A cast. Floats beyond an integer type's range give an unspecified value, as in ONNX."""
    if source is BF16:
        x = np.asarray(x.astype(np.uint32) << 16).view(np.float32)
    if to is BF16:
        bits = x.astype(np.float32).view(np.uint32)
        rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
        return np.where(x != x, 0x7FC0, rounded).astype(np.uint16)
    return x.astype(to.storage)


def compute(name: str, arrays: Sequence[Array], source: DType, result: DType) -> Array:
    """Apply a scalar function whose last operand has type `source`."""
    if any(array.dtype == object for array in arrays):
        return _compute_sizes(name, arrays, result)
    with np.errstate(all="ignore"):
        if name == "bitcast":
            return arrays[0].view(result.storage)
        if name in CONVERSIONS:
            return convert(arrays[0], source, result)
        return np.asarray(SCALARS[name].numpy(*arrays), result.storage)


def _compute_sizes(name: str, arrays: Sequence[Array], result: DType) -> Array:
    function: Callable[..., Size] | None
    if name == "cast":
        function = (lambda a: 1 - sizes.equal(a, 0)) if result is BOOL else (lambda a: a)
    elif name in CONVERSIONS or (SCALARS[name].kinds == _BITS and result is not BOOL):
        function = None
    else:
        function = SCALARS[name].symbolic
    if function is None or result not in (BOOL, I32, I64):
        raise NotConstantError
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*map(as_sizes, arrays)), object)


def as_sizes(array: Array) -> Array:
    return array if array.dtype == object else array.astype(np.int64).astype(object)


def number(value: float, dtype: DType) -> Array:
    """A Python number as a 0-d array in `dtype`'s storage."""
    if dtype is BF16:
        return convert(np.array(value, np.float32), F32, BF16)
    with np.errstate(all="ignore"):
        return np.array(value).astype(dtype.storage)


def identity(combine: str, dtype: DType) -> float:
    """Where a reduction with `combine` starts."""
    return {"add": 0, "mul": 1, "max": dtype.limits[0], "min": dtype.limits[1]}[combine]


class Arithmetic:
    """Python's operators, for tensors and for scalar formulas alike. `==` stays identity."""

    dtype: DType
    __array_ufunc__ = None  # So that `numpy_scalar * value` reaches `__rmul__`.

    def apply(self, name: str, *operands: Any, to: DType | None = None) -> Self:
        """The scalar function `name` of `operands`, among which Python numbers may be."""
        raise NotImplementedError

    def astype(self, dtype: DType) -> Self:
        return self if dtype is self.dtype else self.apply("cast", self, to=dtype)

    def bitcast(self, dtype: DType) -> Self:
        return self if dtype is self.dtype else self.apply("bitcast", self, to=dtype)

    def __add__(self, other: Any) -> Self:
        return self.apply("add", self, other)

    def __radd__(self, other: Any) -> Self:
        return self.apply("add", other, self)

    def __sub__(self, other: Any) -> Self:
        return self.apply("sub", self, other)

    def __rsub__(self, other: Any) -> Self:
        return self.apply("sub", other, self)

    def __mul__(self, other: Any) -> Self:
        return self.apply("mul", self, other)

    def __rmul__(self, other: Any) -> Self:
        return self.apply("mul", other, self)

    def __truediv__(self, other: Any) -> Self:
        return self.apply("div", self, other)

    def __rtruediv__(self, other: Any) -> Self:
        return self.apply("div", other, self)

    def __neg__(self) -> Self:
        return self.apply("neg", self)

    def __abs__(self) -> Self:
        return self.apply("abs", self)

    def __lt__(self, other: Any) -> Self:
        return self.apply("less", self, other)

    def __le__(self, other: Any) -> Self:
        return self.apply("less_equal", self, other)

    def __gt__(self, other: Any) -> Self:
        return self.apply("less", other, self)

    def __ge__(self, other: Any) -> Self:
        return self.apply("less_equal", other, self)

    def __and__(self, other: Any) -> Self:
        return self.apply("and", self, other)

    def __or__(self, other: Any) -> Self:
        return self.apply("or", self, other)

    def __xor__(self, other: Any) -> Self:
        return self.apply("xor", self, other)

    def __invert__(self) -> Self:
        return self.apply("not", self)

    def __lshift__(self, other: Any) -> Self:
        return self.apply("shift_left", self, other)

    def __rshift__(self, other: Any) -> Self:
        return self.apply("shift_right", self, other)

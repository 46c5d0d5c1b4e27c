"""Sizes that an exporter works out in floats, such as `floor(height * 0.5)`, as exact sizes."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from . import primitives as p
from . import scalars, sizes
from .dtypes import I64, Array
from .graph import Node, Type, Value
from .op import TensorOp
from .scalars import NotConstantError

# float32 multiplies a size exactly by a fraction with a denominator up to this.
_EXACT_DENOMINATOR = 256


class _Ratio(NamedTuple):
    numerators: Array
    denominator: int

    def over(self, denominator: int) -> Array:
        return np.asarray(self.numerators * (denominator // self.denominator), object)


def truncated(x: Value, integers: Callable[[Value], Array], depth: int) -> Array:
    """A float tensor cast to sizes. `integers` gives the sizes in an integer tensor."""

    def ratio(x: Value, depth: int) -> _Ratio:
        if x.dtype.kind != "float" or not depth or x.count not in range(1, 9):
            raise NotConstantError
        match x.producer:
            case None if x.data is not None:
                return _constant(x.data)
            case Node(p.elementwise, [source], {"fn": "cast"}) if source.dtype.is_integer:
                return _Ratio(scalars.as_sizes(integers(source)), 1)
            case Node(p.elementwise, operands, {"fn": name}):
                return _apply(name, *(ratio(operand, depth - 1) for operand in operands))
            case Node(p.concat | p.reshape | p.slice as op, operands, attrs):
                parts = [_exact(ratio(operand, depth - 1)) for operand in operands]
                common = max(part.denominator for part in parts)
                arrays = [part.over(common) for part in parts]
                assert isinstance(op, TensorOp)
                moved = op.compute([Value(Type(I64, a.shape), data=a) for a in arrays], attrs)
                return _Ratio(scalars.as_sizes(moved), common)
        raise NotConstantError

    numerators, denominator = ratio(x, depth)
    return scalars.compute("div", [np.asarray(numerators, object), np.array(denominator)], I64, I64)


def _constant(data: Array) -> _Ratio:
    if not (np.abs(data) < sizes.LARGEST).all():
        raise NotConstantError
    fractions = [Fraction(float(number)) for number in data.flat]
    common = max(fraction.denominator for fraction in fractions)
    numerators = np.array([int(fraction * common) for fraction in fractions], object)
    return _exact(_Ratio(numerators.reshape(data.shape), common))


def _exact(x: _Ratio) -> _Ratio:
    """`x`, if a float holds it with no rounding."""
    if x.denominator.bit_count() > 1 or x.denominator > _EXACT_DENOMINATOR:
        raise NotConstantError
    return x


def _apply(name: str, a: _Ratio, *others: _Ratio) -> _Ratio:
    # One rounded division never crosses a whole number, so it may be rounded to one.
    if name in ("floor", "ceil"):
        slack = a.denominator - 1 if name == "ceil" else 0
        return _Ratio(np.asarray((a.numerators + slack) // a.denominator, object), 1)
    if name == "cast":
        return a
    if name not in ("add", "sub", "mul", "div"):
        raise NotConstantError
    a, b = map(_exact, (a, *others))
    if name == "mul":
        return _Ratio(
            np.asarray(a.numerators * b.numerators, object), a.denominator * b.denominator
        )
    if name == "div":
        divisor = b.numerators.flat[0]
        if b.numerators.size > 1 or not isinstance(divisor, int) or divisor <= 0:
            raise NotConstantError
        scale = np.full(b.numerators.shape, b.denominator, object)
        return _Ratio(np.asarray(a.numerators * scale, object), a.denominator * divisor)
    common = math.lcm(a.denominator, b.denominator)
    return _Ratio(scalars.compute(name, [a.over(common), b.over(common)], I64, I64), common)

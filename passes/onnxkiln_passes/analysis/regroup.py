"""A reshape, seen as splitting axes into factors and joining neighbours again."""

from __future__ import annotations

from typing import NamedTuple

from ..ir import sizes
from ..ir.graph import Value
from ..ir.sizes import Shape, Size
from ..patterns import is_scalar, repeated, reshaped


class Factor(NamedTuple):
    size: Size
    old: int  # The axis that holds it before the reshape.
    new: int  # The axis that holds it afterwards.


def factors(old: Shape, new: Shape) -> list[Factor] | None:
    """The factors other than one, outermost first. None if the shapes provably share none."""
    if 0 in old or 0 in new:
        return None
    before, after = ([(n, a) for a, n in enumerate(s) if n != 1][::-1] for s in (old, new))
    found = []
    while before and after:
        (a, old_axis), (b, new_axis) = before.pop(), after.pop()
        if a == b:
            found.append(Factor(a, old_axis, new_axis))
        elif (rest := exact_quotient(b, a)) is not None:
            found.append(Factor(a, old_axis, new_axis))
            after.append((rest, new_axis))
        elif (rest := exact_quotient(a, b)) is not None:
            found.append(Factor(b, old_axis, new_axis))
            before.append((rest, old_axis))
        else:
            return None
    return None if before or after else found


def exact_quotient(a: Size, b: Size) -> Size | None:
    quotient = a // b
    return quotient if quotient * b == a and sizes.at_most(0, quotient) else None


def regrouped_shape(own: Shape, old: Shape, new: Shape) -> Shape | None:
    """What becomes of a shape that broadcasts to `old`, when that is reshaped to `new`."""
    own = (1,) * (len(old) - len(own)) + own
    if own == old:
        return new
    if all(size == 1 for size in own):
        return (1,) * len(new)
    if (parts := factors(old, new)) is None:
        return None
    spanned = {part.new for part in parts if own[part.old] != 1}
    if any(own[part.old] == 1 and part.new in spanned for part in parts):
        return None
    return tuple(size if axis in spanned else 1 for axis, size in enumerate(new))


def regrouped(x: Value, old: Shape, new: Shape) -> Value:
    """`x`, which broadcasts to `old`, as it broadcasts to `new`. Repeated only if it must be."""
    if is_scalar(x):
        return reshaped(x, ())
    shape = regrouped_shape(x.shape, old, new)
    return reshaped(repeated(x, old), new) if shape is None else reshaped(x, shape)

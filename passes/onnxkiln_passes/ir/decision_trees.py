"""Decision trees as one table, walked with one comparison a level and no branch."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from . import ops
from . import primitives as p
from .dtypes import I64
from .graph import Type, Value
from .op import Composite
from .scalars import Arithmetic

# A node is a position in the table, and these are the offsets of its fields. Two siblings are
# interleaved in one record, so the second is at the position after the first.
NEXT, COLUMN, BOUND, LEAF = range(0, 8, 2)
RECORD = 8

_A = TypeVar("_A", bound=Arithmetic)


def descend(field: Callable[[int], _A], key: Callable[[_A], _A]) -> _A:
    """The child that a row goes to. A leaf is its own `NEXT`, and no key reaches its `BOUND`."""
    first = field(NEXT)
    return first + (key(field(COLUMN)) >= field(BOUND)).astype(first.dtype)


@Composite
def forest(
    keys: Value, table: Value, roots: Value, weights: Value, *, depth: int, combine: str
) -> Value:
    """Combines, over each group of trees, the weights of the leaves that each row reaches.

    `keys` is [rows, columns], `roots` [groups, trees] and `weights` [leaves, width], and the result
    is [rows, groups, width]. The caller ensures that the table refers to nothing out of range, and
    that no leaf is deeper than `depth`.
    """
    shape, at = (keys.shape[0], 1, 1), roots
    (rows,) = p.iota.append([], {"shape": shape, "axis": 0}, [Type(I64, shape)])  # Never folded.
    for _ in range(depth):
        at = descend(lambda k: ops.gather(table, at + k), lambda c: ops.gather(keys, rows, c))
    leaves = ops.expand(ops.gather(table, at + LEAF), rows.shape)
    return ops.collapse(ops.gather(weights, leaves), combine, [2])

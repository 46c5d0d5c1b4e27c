"""Operators that users define."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..errors import InvalidArgument
from ..format.element_types import named

Function = Callable[..., Any]

# The place of an input with the same type and rank, or an (element type, rank) pair.
Result = int | tuple[Any, int]


class CustomOp(NamedTuple):
    """With `results`, a function of arrays, called at run time. Without, one of IR values."""

    domain: str
    op_type: str
    function: Function
    results: tuple[Result, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.domain}::{self.op_type}"


def numpy_op(
    domain: str, op_type: str, results: Sequence[Result] = (0,)
) -> Callable[[Function], CustomOp]:
    """Makes an operator of `function(*arrays, **attributes)`, which gives an array or a tuple.

    The compiler needs the type and rank of each result. Their sizes are free.
    """
    if not results:
        raise InvalidArgument(f"Operator {domain}::{op_type} needs at least one result")
    types = tuple(r if isinstance(r, int) else (named(r[0]), r[1]) for r in results)
    return lambda function: CustomOp(domain, op_type, function, types)


def ir_op(domain: str, op_type: str) -> Callable[[Function], CustomOp]:
    """Makes an operator of a function over IR values, compiled and fused like any other."""
    return lambda function: CustomOp(domain, op_type, function)

"""Integers that change, and loops that depend on them, for the hand-written schedules."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from onnxkiln_passes.ir.dtypes import BOOL, I64
from onnxkiln_passes.ir.expr import Expr, Load, const
from onnxkiln_passes.ir.sizes import Size

from .emitter import Emitter


def variable(e: Emitter, start: Size) -> Load:
    place = e.local(I64, 1)[0]
    e.store(place, const(start, I64))
    return place


@contextmanager
def as_long_as(e: Emitter, condition: Expr) -> Iterator[None]:
    flag = e.local(BOOL, 1)[0]
    e.store(flag, condition)
    with e.repeat_while(flag):
        yield
        e.store(flag, condition)

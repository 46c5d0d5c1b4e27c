"""Vectors in formulas, and how well a formula's memory accesses vectorise."""

from __future__ import annotations

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.expr import Expr, Load
from onnxkiln_passes.ir.sizes import Counter, Size
from onnxkiln_passes.ir.term import Term, substitute

# A vector with one of these strides is read as contiguous vectors, and shuffled together.
SHUFFLED_STRIDES = (-1, 2, 3, 4)


class Lane(Counter):
    """The position within a vector."""

    @property
    def width(self) -> int:
        assert isinstance(self.extent, int)
        return self.extent


class Register(Expr):
    """A value that was computed earlier: every lane of it, or the one at a fixed position."""

    __match_args__ = ("name", "dtype", "position")
    name: str
    position: Size

    @property
    def whole(self) -> Term:
        return Register(self.name, self.dtype, None)


def lanes_in(width: int) -> Size:
    return Lane("lane", width).size if width > 1 else 0


def lane_of(term: Term | int) -> Lane | None:
    free = () if isinstance(term, int) else term.free
    return next((symbol for symbol in free if isinstance(symbol, Lane)), None)


def is_dense(load: Load, counter: Counter) -> bool:
    """Whether neighbouring values of `counter` read neighbouring elements, at least in runs."""
    if (stride := sizes.stride_of(load.address, counter)) is not None:
        return stride in (0, 1) or sizes.interval(stride) == (0, 1)
    run, lane = Counter("run", counter.extent // 4), Counter("offset", 4)
    address = substitute(load.address, {counter: 4 * run.size + lane.size})
    return sizes.stride_of(address, lane) in (0, 1)

"""Vectors in formulas, and how well a formula's memory accesses vectorise."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.expr import Apply, Const, Expr, Load, Reduce, When
from onnxkiln_passes.ir.sizes import Counter, Quotient, Size
from onnxkiln_passes.ir.term import Term, substitute, walk

# What the schedules take a size to be, to choose between plans, when only a run knows it.
# An input that the model shrinks to almost nothing, as it would audio, must be a larger one.
_TYPICAL_SIZES, _ALMOST_NOTHING = (64, 1 << 10, 1 << 14, 1 << 18), 4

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


def guess(size: Size) -> int:
    if isinstance(size, int):
        return max(size, 0)
    for typical in _TYPICAL_SIZES:
        value: int = substitute(size, dict.fromkeys(size.free, typical))
        if value > _ALMOST_NOTHING:
            break
    return max(value, 0)


def counters_in(index: Sequence[Size]) -> list[Counter]:
    return [symbol for size in index if isinstance(symbol := sizes.as_symbol(size), Counter)]


def loads_in(part: Any) -> Iterator[Load]:
    return (term for term in walk(part) if isinstance(term, Load))


def formulas_in(part: Any) -> Iterator[Expr]:
    """The terms that make up a value, without those in addresses and margins."""
    terms = walk(part, lambda term: isinstance(term, Apply | When | Reduce))
    return (term for term in terms if isinstance(term, Expr))


def reductions_in(part: Any) -> list[Reduce]:
    """Each comes after those inside it."""
    found = [term for term in formulas_in(part) if isinstance(term, Reduce)]
    return sorted(found, key=lambda term: sum(isinstance(t, Reduce) for t in formulas_in(term)))


def rewritten(part: Any, change: Callable[[Expr], Expr]) -> Any:
    """`part` with `change` applied to each operation, guard and reduction, from the inside out."""
    done: dict[Expr, Expr] = {}

    def visit(item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(map(visit, item))
        if not isinstance(item, Apply | When | Reduce):
            return item
        if item not in done:
            parts = visit(item.parts)
            done[item] = change(item if parts == item.parts else item.rebuild(*parts))
        return done[item]

    return visit(part)


def is_dense(load: Load, counter: Counter) -> bool:
    """Whether neighbouring values of `counter` read neighbouring elements, at least in runs."""
    if (stride := sizes.stride_of(load.address, counter)) is not None:
        return stride in (0, 1) or sizes.interval(stride) == (0, 1)
    run, lane = Counter("run", counter.extent // 4), Counter("offset", 4)
    address = substitute(load.address, {counter: 4 * run.size + lane.size})
    return sizes.stride_of(address, lane) in (0, 1)


def coalesce(counters: Sequence[Counter], part: Any) -> tuple[list[Counter], Any]:
    """Join neighbouring counters that `part` only uses together, as one longer counter."""
    joined = list(counters[-1:])
    for outer in reversed(counters[:-1]):
        inner = joined[0]
        both = Counter(f"{outer.name}+", outer.extent * inner.extent)
        first = both.size // (inner.extent or 1)
        merged = substitute(part, {outer: first, inner: both.size - first * inner.extent})
        if any(isinstance(t, Quotient) and both in t.free for t in walk(merged)):
            joined.insert(0, outer)
        else:
            joined[0], part = both, merged
    return joined, part


def cost(part: Any, varying: Sequence[Counter] | None = None, *, reductions: bool = True) -> Size:
    """Roughly how many operations one element takes: all, or those that depend on `varying`."""

    def counts(term: Term) -> bool:
        computed = isinstance(term, Expr) and not isinstance(term, Const)
        return computed and (varying is None or not term.free.isdisjoint(varying))

    total: Size = 0
    for term in filter(counts, walk(part, lambda t: counts(t) and not isinstance(t, Reduce))):
        if isinstance(term, Reduce):
            steps = sizes.product(term.extents) if reductions else 0
            total += steps * (cost(term.body, term.counters) + 1)
        else:
            total += (
                _GUARD_COST if isinstance(term, When) else _COSTS.get(getattr(term, "name", ""), 1)
            )
    return total


_GUARD_COST = 10
_COSTS = {
    **dict.fromkeys(("div", "sqrt"), 6),
    **dict.fromkeys(
        ("exp", "sigmoid", "tanh", "erf", "normal_cdf", "log", "expm1", "log1p", "sin", "cos"), 20
    ),
    "pow": 80,
    **dict.fromkeys(("tan", "rem", "sinh", "cosh", "asin", "acos", "atan", "atan2"), 200),
}

"""A rough cost of a formula, from which schedules choose task sizes and unrolling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.expr import Apply, Const, Expr, Reduce, When
from onnxkiln_passes.ir.sizes import Counter, Size
from onnxkiln_passes.ir.term import Term, walk

_GUARD_COST = 10
_COSTS = {
    **dict.fromkeys(("div", "sqrt"), 6),
    **dict.fromkeys(
        ("exp", "sigmoid", "tanh", "erf", "normal_cdf", "log", "expm1", "log1p", "sin", "cos"), 20
    ),
    "pow": 80,
    **dict.fromkeys(("tan", "rem", "sinh", "cosh", "asin", "acos", "atan", "atan2"), 200),
}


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
        elif isinstance(term, When):
            total += _GUARD_COST
        else:
            total += _COSTS.get(term.name, 1) if isinstance(term, Apply) else 1
    return total

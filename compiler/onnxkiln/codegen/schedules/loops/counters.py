"""Changes of loop variables that make addresses linear."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxkiln_passes.ir import sizes
from onnxkiln_passes.ir.expr import Expr, Reduce
from onnxkiln_passes.ir.sizes import Counter, Quotient
from onnxkiln_passes.ir.term import free_symbols, substitute, walk

from ...emit.formulas import coalesce, rewritten


def split_at_quotients(counters: Sequence[Counter], part: Any) -> tuple[list[Counter], Any]:
    """A counter that `part` divides, as after a reshape, becomes a quotient and a remainder."""
    for quotient in (term for term in walk(part) if isinstance(term, Quotient)):
        for k, counter in enumerate(counters):
            if halves := _halves(counter, quotient):
                outer, inner = halves
                part = substitute(part, {counter: outer.size * inner.extent + inner.size})
                return split_at_quotients([*counters[:k], *halves, *counters[k + 1 :]], part)
    return list(counters), part


def _halves(counter: Counter, quotient: Quotient) -> tuple[Counter, Counter] | None:
    stride = sizes.stride_of(quotient.dividend, counter)
    if not isinstance(stride, int) or stride <= 0 or quotient.divisor % stride != 0:
        return None
    run = quotient.divisor // stride
    if run in (1, counter.extent) or counter.extent % run != 0:
        return None
    outer = Counter(f"{counter.name}/", counter.extent // run)
    inner = Counter(f"{counter.name}%", run)
    left = substitute(quotient.size, {counter: outer.size * run + inner.size})
    return None if inner in free_symbols(left) else (outer, inner)


def with_joined_reductions(value: Expr) -> Expr:
    def join(term: Expr) -> Expr:
        if not isinstance(term, Reduce):
            return term
        counters, body = coalesce(term.counters, term.body)
        return Reduce(term.combine, tuple(counters), body)

    joined: Expr = rewritten(value, join)
    return joined

"""The default schedule: any formula as vectorised loops, split over the threads."""

from __future__ import annotations

from dataclasses import replace

from onnxkiln_passes.ir import composites, sizes
from onnxkiln_passes.ir.dtypes import F32
from onnxkiln_passes.ir.expr import Apply, Buffer, Expr, Formula, Reduce, grid
from onnxkiln_passes.ir.op import compose
from onnxkiln_passes.ir.sizes import Quotient
from onnxkiln_passes.ir.term import walk

from ...emit.approximations import exp_flushed
from ...emit.formulas import counters_in, reductions_in, rewritten
from ...kernel import flat
from ...plan import Plan
from .counters import split_at_quotients, with_joined_reductions
from .nest import add_nest
from .partials import with_partial_results

_SOFTMAXES = (composites.softmax, composites.log_softmax)
_NORMS = (*_SOFTMAXES, composites.layer_norm, composites.rms_norm)


def loops(plan: Plan) -> bool:
    kernel = plan.kernel
    formulas = kernel.formulas
    for node in kernel.anchors:
        if node.op in _NORMS and any(_repeats_reductions(formulas[x]) for x in kernel.outputs):
            known = {x: formulas[x] for x in kernel.body.params}
            known[node.result] = materialize(plan, formulas[node.result])
            formulas = compose(kernel.body, known)
    has_softmax = any(node.op in _SOFTMAXES for node in kernel.anchors)
    for result, output in kernel.outputs.items():
        fill(plan, output, _with_weights(formulas[result]) if has_softmax else formulas[result])
    return True


def _with_weights(source: Formula) -> Formula:
    return replace(source, element=lambda index: rewritten(source.element(index), _as_weight))


def _as_weight(term: Expr) -> Expr:
    """Once a row's maximum is taken away, `exp` need not handle positive numbers."""
    match term:
        case Apply("exp", dtype, [Apply("sub", _, [_, Reduce("max")]) as shifted]) if dtype is F32:
            return exp_flushed(shifted)
    return term


def _repeats_reductions(source: Formula) -> bool:
    """Whether a reshape has mixed a norm's rows, so that no order of loops finds each once."""
    index = grid(source.shape)
    counters, value = split_at_quotients(counters_in(index), source.element(index))
    for term in reductions_in(value):
        rows = [counter for counter in counters if counter in term.free]
        steps = sizes.product([*term.extents, *(counter.extent for counter in rows)])
        mixed = any(isinstance(t, Quotient) and not t.free.isdisjoint(rows) for t in walk(term))
        if mixed and not sizes.at_most(steps, sizes.product(source.shape)):
            return True
    return False


def materialize(plan: Plan, source: Formula) -> Formula:
    """Adds stages that compute `source` into a temporary, and gives that."""
    buffer = plan.temporary(source.dtype, sizes.product(source.shape))
    fill(plan, buffer, source)
    return flat(buffer, source.shape)


def fill(plan: Plan, buffer: Buffer, source: Formula) -> None:
    if 0 in source.shape:
        return
    index = grid(source.shape)
    store = buffer[sizes.ravel(index, source.shape)], source.element(index)
    counters, (place, value) = split_at_quotients(counters_in(index), store)
    value = with_partial_results(plan, counters, with_joined_reductions(value))
    add_nest(plan, counters, place, value)

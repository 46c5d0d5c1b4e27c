"""Loops over any items, on top of the IR's, which take tensors of fixed ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.builder import current
from onnxkiln_passes.ir.dtypes import I64
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Size
from onnxkiln_passes.ir.term import free_symbols
from onnxkiln_runtime.errors import Unsupported

from ..values.containers import Form, Item, common_form, flat, flatten, form_of, unflatten
from ..values.unranked import MOST_AXES, Tensor, Unranked, merged, simplest
from .flow import Items


class Step(NamedTuple):
    carried: Items
    stacked: Sequence[Tensor] = ()
    proceed: Size = 1


class _Widened(Exception):
    """An iteration gave back a more general form than it was given."""


def loop(trips: Size, initial: Items, body: Callable[..., Step]) -> list[Item]:
    """As `control.loop`. The body is built again until its forms hold what it gives back."""
    given = list(map(form_of, initial))
    forms = [common_form([form]) for form in given]
    given_back: list[Form] = []  # Of the carried values, and then the stacked ones.

    def iterate(counter: Size, *tensors: Value) -> control.Iteration:
        step = body(counter, *unflatten(forms, iter(tensors)))
        require(len(step.carried) == len(initial), "a loop must give back what it carries")
        carried = [_bounded(x, form) for x, form in zip(step.carried, given)]
        own = free_symbols((counter, *(x.shape for x in tensors))) - outer_symbols
        hidden = own | control.defined_by(current().nodes)
        found = list(map(form_of, (*carried, *step.stacked)))
        given_back[:] = [replace(f, outlines=merged(f.outlines, hidden)) for f in found]
        wider = [common_form(each) for each in zip(given, forms, given_back)]
        if wider != forms:
            forms[:] = wider
            raise _Widened
        stacked = flatten(step.stacked, given_back[len(forms) :])
        return control.Iteration(flatten(carried, forms), stacked, step.proceed)

    while True:
        if any(len(form.outlines) > 2 * MOST_AXES for form in forms):
            raise Unsupported("the ranks of what it carries grow without a bound")
        start = flatten(initial, forms)
        outer_symbols = free_symbols(tuple(x.shape for x in start))
        try:
            results = iter(control.loop(trips, start, iterate))
            break
        except _Widened:
            continue
    runs = sizes.at_most(1, trips)
    for k, back in enumerate(given_back[: len(forms)]):
        if runs and forms[k].kind == "unranked" and back.outlines:
            forms[k] = replace(forms[k], outlines=back.outlines)  # It is not the initial value.
    carried = unflatten(forms, results)
    return [*carried, *(_stack(form, results, runs) for form in given_back[len(forms) :])]


def _bounded(item: Item, initial: Form) -> Item:
    """A carried tensor may gain an axis in each iteration, but code is built for only so many."""
    most = max(MOST_AXES, initial.rank or 0)
    if not isinstance(item, Unranked) or not len(item.outlines[0]) <= most < len(item.outlines[-1]):
        return item
    message = "a value that the loop carries has {0} axes, but may have at most {1}"
    control.check(sizes.less_equal(item.rank, most), message, item.rank, most)
    return replace(item, outlines=tuple(x for x in item.outlines if len(x) <= most))


def _stack(element: Form, results: Iterator[Value], runs: bool) -> Tensor:
    """With no iteration to give it a rank, a stack of unranked tensors is an empty vector."""
    values = next(results)
    if element.kind == "tensor":
        return values
    shapes = next(results)
    count = shapes.shape[0]
    first = ops.narrow(shapes, 0, 0, sizes.minimum(count, 1))
    (clash,) = ops.to_sizes(ops.reduce(~ops.equal(shapes, ops.pad_to(first, 0, 1)), "max", [0, 1]))
    control.check(1 - clash, "a value that is stacked changes its shape")
    outlines = [(count, *outline) for outline in (*element.outlines, *([] if runs else [()]))]
    shape = ops.concat([ops.constant([count], I64), flat(first)], 0)
    return simplest(Unranked(flat(values), shape, merged(outlines)))

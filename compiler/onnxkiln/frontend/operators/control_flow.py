"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from onnxkiln_passes.ir import control, ops, sizes
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.primitives import put
from onnxkiln_passes.ir.sizes import Size

from ..control import flow, loops
from ..control.loops import Step
from ..control.subgraph import Subgraph
from ..registry import Static, converts
from ..values.containers import Item, flat
from ..values.unranked import Tensor, Unranked
from .indices import element, flip, single

_ENDLESS = 2**62


def tensors(items: Sequence[Item]) -> list[Tensor]:
    found = [item for item in items if isinstance(item, Tensor)]
    require(len(found) == len(items), "expected a tensor, not a sequence or an optional")
    return found


def _in_any_rank(build: Callable[[Value], Value], item: Item) -> Tensor:
    (x,) = tensors([item])
    (result,) = tensors(flow.choose(flow.by_rank(x, lambda ranked: [build(ranked)])))
    return result


def _truth(flag: Tensor) -> Size:
    values = flag.values if isinstance(flag, Unranked) else flat(flag)
    return single(ops.to_sizes(ops.require_shape(values, [1], "the length of a condition")))


@converts("If")
def if_(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> flow.Choice:
    return flow.either(_truth(*tensors([condition])), then_branch, else_branch)


@converts("Loop")
def loop(
    trips: Static = (_ENDLESS,), proceed: Static = (1,), *initial: Item, body: Subgraph
) -> tuple[Item, ...]:
    count, (counter_rank, flag_rank) = len(initial), body.graph.input_ranks[:2]
    require(len(body.graph.inputs) == 2 + count, f"its body must take {2 + count} inputs")

    def step(counter: Size, *carried: Item) -> Step:
        iteration = ops.reshape(ops.from_size(counter), [1] * counter_rank)
        results = body(iteration, ops.reshape(ops.constant(True), [1] * flag_rank), *carried)
        again, *stacked = tensors([results[0], *results[1 + count :]])
        return Step(results[1 : 1 + count], stacked, _truth(again))

    return tuple(loops.loop(single(trips) * single(proceed), initial, step))


def _scan(body: Subgraph, states: Sequence[Value], series: Sequence[Value]) -> list[Tensor]:
    """Each of `series` is read along its first axis."""
    length = series[0].shape[0]
    series = [ops.require_shape(x, put(x.shape, 0, length), "a scanned length") for x in series]

    def step(counter: Size, *carried: Item) -> Step:
        results = tensors(body(*carried, *(element(x, counter) for x in series)))
        return Step(results[: len(states)], results[len(states) :])

    return tensors(loops.loop(length, states, step))


def _directed(series: Sequence[Value], directions: Sequence[int]) -> list[Value]:
    flags = directions or [0] * len(series)
    return [flip(x, 0) if back else x for x, back in zip(series, flags, strict=True)]


def _arranged(stack: Tensor, backwards: int, axis: int) -> Tensor:
    if not backwards and not axis:
        return stack
    return _in_any_rank(lambda x: ops.move_axis(flip(x, 0) if backwards else x, 0, axis), stack)


@converts("Scan", since=9)
def scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Item, ...]:
    count = len(inputs) - num_scan_inputs
    axes = scan_input_axes or [0] * num_scan_inputs
    series = [ops.move_axis(x, axis, 0) for x, axis in zip(inputs[count:], axes, strict=True)]
    results = _scan(body, inputs[:count], _directed(series, scan_input_directions))
    stacks = results[count:]
    given = (scan_output_directions or [0] * len(stacks), scan_output_axes or [0] * len(stacks))
    return *results[:count], *(_arranged(*each) for each in zip(stacks, *given, strict=True))


@converts("Scan", since=8)
def scan_8(
    lengths: Value | None,
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> tuple[Item, ...]:
    """Every input has a batch axis first."""
    count, (batch, longest) = len(inputs) - num_scan_inputs, inputs[-1].shape[:2]
    inputs = tuple(ops.require_shape(x, put(x.shape, 0, batch), "a batch size") for x in inputs)

    def one(row: Size) -> Step:
        own, length = [element(x, row) for x in inputs], longest
        if lengths is not None:
            length = control.bind_dim(ops.gather(lengths, ops.from_size(row)), signed=False)
            control.check(
                sizes.less_equal(length, longest), "length {0} is over {1}", length, longest
            )
        series = [ops.require_shape(x, put(x.shape, 0, longest)) for x in own[count:]]
        series = _directed([ops.narrow(x, 0, 0, length) for x in series], directions)
        results = _scan(body, own[:count], series)
        pad = partial(ops.pad_axis, axis=0, before=0, after=longest - length)
        return Step([], [*results[:count], *(_in_any_rank(pad, x) for x in results[count:])])

    return tuple(loops.loop(batch, [], one))

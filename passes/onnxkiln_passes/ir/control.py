"""What the host function does itself: checks, run-time sizes, control flow, copies and host steps.

A node lists the symbols that it gives values to in its `defines` attribute.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from . import sizes
from .builder import current, trace
from .dtypes import DType
from .errors import require
from .graph import Block, Node, Type, Value
from .op import Op
from .sizes import Poly, Shape, Size
from .term import free_symbols

CHECK = Op("check", pure=False)  # condition, message, values
BIND_DIM = Op("bind_dim", pure=False)  # Reads an integer scalar. A negative size is an error.
IF = Op("if")  # condition; two regions
LOOP = Op("loop")  # trips, proceed, counter, count; one region
SPLICE = Op("splice")  # ranges: a start and a count of elements for each operand
HOST = Op("host", pure=False)  # name, config
FUSED = Op("fused")  # One kernel. Its region takes the operands and uses nothing else but literals.


def check(condition: Size, message: str, a: Size = 0, b: Size = 0) -> None:
    """Fail unless `condition` holds: now, if it never can. `{0}` and `{1}` become `a` and `b`."""
    if condition == 0:
        require(False, message.replace("{0}", str(a)).replace("{1}", str(b)))
    if condition != 1:
        CHECK.append([], {"condition": condition, "message": message, "values": (a, b)}, [])


def fail(message: str) -> None:
    """Fail if a run gets here."""
    CHECK.append([], {"condition": 0, "message": message, "values": (0, 0)}, [])


def bind_dim(x: Value, *, signed: bool) -> Poly:
    """A new symbol for the one integer or bool in `x`."""
    require(x.count == 1 and not x.dtype.is_float, f"a size is one integer, not {x.type}")
    symbol = current().function.fresh_symbol(signed=signed)
    BIND_DIM.append([x], {"defines": (symbol,)}, [])
    return symbol


class Span(NamedTuple):
    """Consecutive elements of a tensor, in row-major order. The caller keeps them in range."""

    source: Value
    start: Size
    length: Size


def splice(spans: Sequence[Span], shape: Shape | None = None) -> Value:
    """The spans' elements, joined: as a vector, or else in `shape`.

    If the first span starts a tensor that nothing reads later, it stays where it is. So appending
    in a loop takes linear time, which a `concat` does not.
    """
    spans = [span for span in spans if span.length != 0] or spans[:1]
    shape = (sizes.total(span.length for span in spans),) if shape is None else shape
    attrs = {"ranges": tuple((span.start, span.length) for span in spans)}
    sources = [span.source for span in spans]
    return SPLICE.append(sources, attrs, [Type(sources[0].dtype, shape)])[0]


def defined_by(nodes: Sequence[Node]) -> frozenset[sizes.Symbol]:
    return free_symbols(tuple(node.defines for node in nodes))


def _loosen(type_: Type, varying: Sequence[bool], defines: list[Poly]) -> Type:
    """`type_` with a new symbol, added to `defines`, on each varying axis."""
    shape = list(type_.shape)
    for axis in range(len(shape)):
        if varying[axis]:
            defines.append(current().function.fresh_symbol())
            shape[axis] = defines[-1]
    return Type(type_.dtype, tuple(shape))


def _differing(a: Type, b: Type) -> list[bool]:
    require(a.dtype is b.dtype and len(a.shape) == len(b.shape), f"a value is either {a} or {b}")
    return [x != y for x, y in zip(a.shape, b.shape)]


def branch(condition: Size, then: Block, otherwise: Block) -> tuple[Value, ...]:
    """The results of one of two traced blocks, which agree in types and ranks."""
    if isinstance(condition, int):
        taken, dropped = (then, otherwise) if condition else (otherwise, then)
        results = taken.results
        current().nodes.extend(taken.nodes)
        taken.use(())
        dropped.unlink()
        return results
    require(len(then.results) == len(otherwise.results), "the branches differ in their outputs")
    defines: list[Poly] = []
    types = [
        _loosen(a.type, _differing(a.type, b.type), defines)
        for a, b in zip(then.results, otherwise.results)
    ]
    attrs = {"condition": condition, "defines": tuple(defines)}
    return IF.append([], attrs, types, [then, otherwise])


class Iteration(NamedTuple):
    carried: Sequence[Value]
    stacked: Sequence[Value] = ()  # Collected along a new first axis.
    proceed: Size = 1  # Whether another iteration may follow.


def loop(
    trips: Size, initial: Sequence[Value], body: Callable[..., Iteration]
) -> tuple[Value, ...]:
    """Run `body(counter, *carried)` at most `trips` times: the last carried values, then stacks.

    A carried value may change its sizes. `body` is traced again until it is known which.
    """
    function = current().function
    counter = function.fresh_symbol()
    varying = [[False] * x.rank for x in initial]
    steps: list[Iteration] = []

    def step(*carried: Value) -> list[Value]:
        steps.append(body(counter, *carried))
        require(len(steps[-1].carried) == len(initial), "a loop must give back what it carries")
        for before, after, flags in zip(carried, steps[-1].carried, varying):
            flags[:] = map(max, flags, _differing(before.type, after.type))
        return [*steps[-1].carried, *steps[-1].stacked]

    while True:
        defines = [counter]
        types = [_loosen(x.type, flags, defines) for x, flags in zip(initial, varying)]
        block = trace(step, types)
        if sum(map(sum, varying)) == len(defines) - 1:
            break
        block.unlink()
    inner = defined_by(block.nodes) | free_symbols(tuple(defines))
    count = sizes.maximum(trips, 0)
    if steps[-1].proceed != 1:
        defines.append(function.fresh_symbol())
        count = defines[-1]
    for x in steps[-1].stacked:
        changing = [bool(free_symbols(size) & inner) for size in x.shape]
        types.append(Type(x.dtype, (count, *_loosen(x.type, changing, defines).shape)))
    attrs = {"trips": trips, "proceed": steps[-1].proceed, "counter": counter, "count": count}
    return LOOP.append(initial, attrs | {"defines": tuple(defines)}, types, [block])


def host(
    name: str,
    operands: Sequence[Value],
    results: Sequence[tuple[DType, Sequence[Size | None]]],
    config: Mapping[str, Any],
) -> tuple[Value, ...]:
    """A step that the runtime performs. A result's size of None is found by running it."""
    defines: list[Poly] = []
    types = [
        _loosen(Type(dtype, tuple(s or 0 for s in shape)), [s is None for s in shape], defines)
        for dtype, shape in results
    ]
    attrs = {"name": name, "config": json.dumps(config), "defines": tuple(defines)}
    return HOST.append(operands, attrs, types)

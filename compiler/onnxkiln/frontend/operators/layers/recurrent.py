"""LSTM, GRU and RNN. The inputs of all steps are projected at once, before the loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from onnxkiln_passes.ir import control, ops, primitives, sizes
from onnxkiln_passes.ir.dtypes import I64
from onnxkiln_passes.ir.errors import require
from onnxkiln_passes.ir.graph import Value
from onnxkiln_passes.ir.sizes import Size

from ...registry import Site, converts
from ..indices import along, element, flip
from ..tensors import arithmetic
from ..tensors.slicing import reverse_sequence

# Gives the next states, the hidden one first, from a step's projected input and the last states.
Cell: TypeAlias = Callable[..., Sequence[Value]]

_CACHED_WEIGHTS = 100_000  # A core keeps this many near. More are better split over the cores.

# Each function, and how many of alpha and beta it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], int]] = {
    "affine": (arithmetic.affine, 2),
    "elu": (arithmetic.elu, 1),
    "hardsigmoid": (arithmetic.hard_sigmoid, 2),
    "leakyrelu": (arithmetic.leaky_relu, 1),
    "relu": (arithmetic.relu, 0),
    "scaledtanh": (arithmetic.scaled_tanh, 2),
    "sigmoid": (ops.sigmoid, 0),
    "softplus": (arithmetic.softplus, 0),
    "softsign": (arithmetic.softsign, 0),
    "tanh": (ops.tanh, 0),
    "thresholdedrelu": (arithmetic.thresholded_relu, 1),
}


def _directions(x: Value, ways: range) -> Value:
    return ops.narrow(x, 0, ways.start, len(ways))


def _rows(x: Value, ways: range) -> Value:
    """A vector for each direction, as [directions, 1, size]."""
    return ops.unsqueeze(_directions(x, ways), [1])


class _Layer:
    """What the three operators share."""

    def __init__(
        self,
        x: Value,
        w: Value,
        r: Value,
        b: Value | None,
        lengths: Value | None,
        usual: Sequence[str],
        *,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        activations: Sequence[str] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        layout: int = 0,
    ) -> None:
        require(x.rank == w.rank == r.rank == 3, "X, W and R must have three axes")
        ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
        require(direction in ways, f"{direction!r} is not a direction")
        self.backward, self.layout, self.clip, self.input = ways[direction], layout, clip, x
        self.x = self._time_major(x)
        self.hidden = r.shape[2] if hidden_size is None else hidden_size
        count, self.width = len(self.backward), w.shape[1]
        self.w = ops.widen(ops.require_shape(w, [count, *w.shape[1:]], "a size of W"))
        self.r = ops.widen(ops.require_shape(r, [count, self.width, self.hidden], "a size of R"))
        b = ops.full([count, 2 * self.width], 0, x.dtype) if b is None else b
        self.b = ops.widen(ops.require_shape(b, [count, 2 * self.width], "a size of B"))
        if lengths is not None:
            lengths = ops.require_shape(lengths.astype(I64), self.x.shape[1:2], "the batch size")
        self.lengths = lengths

        numbers = {"alpha": list(activation_alpha), "beta": list(activation_beta)}
        functions = []
        for name in activations or [*usual] * count:
            require(name.lower() in _ACTIVATIONS, f"{name!r} is not an activation")
            function, takes = _ACTIVATIONS[name.lower()]
            given = {key: left.pop(0) for key, left in list(numbers.items())[:takes] if left}
            functions.append(partial(function, **given))
        self.activations = [functions[k * len(usual) :][: len(usual)] for k in range(count)]
        # Small directions with one cell share a loop, in which each can have a core of its own.
        cells = {tuple((f.func, *f.keywords.items()) for f in cell) for cell in self.activations}
        shared = len(cells) == 1 and sizes.at_most(self.width * self.hidden, _CACHED_WEIGHTS)
        self.loops = [range(count)] if shared else [range(k, k + 1) for k in range(count)]

    def _time_major(self, x: Value) -> Value:
        return ops.move_axis(ops.widen(x), self.layout, 0)

    def gate(self, x: Value, first: int, count: int = 1) -> Value:
        return ops.narrow(x, -1, first * self.hidden, count * self.hidden)

    def clipped(self, x: Value) -> Value:
        return x if self.clip is None else ops.clamp(x, -self.clip, self.clip)

    def parts(self, ways: range) -> tuple[Value, Value, Value, Sequence[Callable[[Value], Value]]]:
        """R transposed, the input's bias, the state's bias, and the activations."""
        both = _rows(self.b, ways)
        biases = (ops.narrow(both, -1, k * self.width, self.width) for k in (0, 1))
        recurrence = ops.swap_last(_directions(self.r, ways))
        return recurrence, next(biases), next(biases), self.activations[ways.start]

    def run(
        self,
        node: Site,
        initial: Sequence[Value | None],
        build: Callable[[range], tuple[Value, Cell]],
    ) -> tuple[Value | None, ...]:
        """`build(ways)` gives the bias of the projection, and the cell, of some directions."""
        shape = [len(self.backward), self.x.shape[1], self.hidden]
        states = [
            ops.full(shape, 0, self.x.dtype)
            if state is None
            else ops.require_shape(self._time_major(state), shape, "a size of the initial state")
            for state in initial
        ]
        runs = [
            self._run_loop(
                ways, [_directions(x, ways) for x in states], *build(ways), node.wants(0)
            )
            for ways in self.loops
        ]

        def joined(parts: Sequence[Value], axis: int) -> Value:
            whole = ops.concat(parts, axis)
            whole = ops.move_axis(whole, -2, 0) if self.layout else whole
            return arithmetic.like(whole, self.input)

        columns = list(zip(*runs))
        history = joined(columns[-1], 1) if node.wants(0) else None
        return history, *(joined(parts, 0) for parts in columns[: len(states)])

    def _ordered(self, series: Value, way: int) -> Value:
        if not self.backward[way]:
            return series
        return flip(series, 0) if self.lengths is None else reverse_sequence(series, self.lengths)

    def _run_loop(
        self, ways: range, states: Sequence[Value], bias: Value, cell: Cell, keep: bool
    ) -> list[Value]:
        """The last states, [directions, batch, size], then every hidden state if `keep`."""
        steps = self.x.shape[0]
        lengths = None if self.lengths is None else along(self.lengths, 0, 2)
        projected = [
            self._ordered(
                ops.matmul(self.x, ops.swap_last(element(self.w, way))) + element(bias, k), way
            )
            for k, way in enumerate(ways)
        ]

        def step(time: Size, *before: Value) -> control.Iteration:
            after = cell(ops.concat([ops.narrow(x, 0, time, 1) for x in projected], 0), *before)
            if lengths is not None:
                live = ops.from_size(time) < lengths
                after = [ops.where(live, new, old) for new, old in zip(after, before)]
            return control.Iteration(after, after[:1] if keep else ())

        if steps == 1:
            only = step(0, *states)
            results = [*only.carried, *(ops.unsqueeze(y, [0]) for y in only.stacked)]
        else:
            results = list(control.loop(steps, states, step))
        last = results[: len(states)]
        if lengths is not None:
            last = [ops.where(lengths > 0, y, 0) for y in last]
        if keep:
            history = results[-1]
            if lengths is not None:
                live = primitives.iota(shape=(steps, 1, 1, 1), axis=0) < lengths
                history = ops.where(live, history, 0)
            parts = [
                self._ordered(element(ops.move_axis(history, 1, 0), k), way)
                for k, way in enumerate(ways)
            ]
            last.append(ops.concat([ops.unsqueeze(part, [1]) for part in parts], 1))
        return last


@converts("RNN")
def rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    node: Site,
    **attrs: Any,
) -> tuple[Value | None, ...]:
    layer = _Layer(x, w, r, b, lengths, ["Tanh"], **attrs)

    def build(ways: range) -> tuple[Value, Cell]:
        recurrence, input_bias, state_bias, (f,) = layer.parts(ways)
        cell = lambda projected, h: [f(layer.clipped(ops.matmul(h, recurrence) + projected))]
        return input_bias + state_bias, cell

    return layer.run(node, [initial_h], build)


@converts("GRU")
def gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    *,
    node: Site,
    linear_before_reset: int = 0,
    **attrs: Any,
) -> tuple[Value | None, ...]:
    layer = _Layer(x, w, r, b, lengths, ["Sigmoid", "Tanh"], **attrs)
    gate = layer.gate

    def build(ways: range) -> tuple[Value, Cell]:
        recurrence, input_bias, state_bias, (f, g) = layer.parts(ways)
        first = recurrence if linear_before_reset else gate(recurrence, 0, 2)
        second = None if linear_before_reset else gate(recurrence, 2)

        def cell(projected: Value, h: Value) -> list[Value]:
            mixed = ops.matmul(h, first)
            mixed = mixed + state_bias if second is None else mixed
            update, reset = (f(layer.clipped(gate(mixed, k) + gate(projected, k))) for k in (0, 1))
            memory = reset * gate(mixed, 2) if second is None else ops.matmul(reset * h, second)
            candidate = g(layer.clipped(memory + gate(projected, 2)))
            return [(1 - update) * candidate + update * h]

        return input_bias if linear_before_reset else input_bias + state_bias, cell

    return layer.run(node, [initial_h], build)


@converts("LSTM")
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    node: Site,
    input_forget: int = 0,
    **attrs: Any,
) -> tuple[Value | None, ...]:
    layer = _Layer(x, w, r, b, lengths, ["Sigmoid", "Tanh", "Tanh"], **attrs)

    def build(ways: range) -> tuple[Value, Cell]:
        recurrence, input_bias, state_bias, (f, g, squash) = layer.parts(ways)
        peeks = None if peepholes is None else _rows(ops.widen(peepholes), ways)

        def cell(projected: Value, h: Value, c: Value) -> list[Value]:
            gates = ops.matmul(h, recurrence) + projected

            def opening(k: int, seen: Value) -> Value:
                """Gate 0 is the input's, 1 the output's and 2 forgets."""
                total = layer.gate(gates, k)
                return f(
                    layer.clipped(total if peeks is None else total + layer.gate(peeks, k) * seen)
                )

            taken = opening(0, c)
            kept = 1 - taken if input_forget else opening(2, c)
            c = kept * c + taken * g(layer.clipped(layer.gate(gates, 3)))
            return [opening(1, c) * squash(c), c]

        return input_bias + state_bias, cell

    return layer.run(node, [initial_h, initial_c], build)

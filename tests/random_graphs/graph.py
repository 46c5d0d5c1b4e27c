"""An ONNX graph under construction, in which each tensor carries the value that it must have.

A graph can be built again with noise wherever it rounds, which shows how far each element may move.
"""

from dataclasses import dataclass, replace

import numpy as np
from onnx import helper, numpy_helper

SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 16, 17, 33)
SPECIAL = (np.nan, np.inf, -np.inf, 0.0, -0.0)
MOST_ELEMENTS = 20_000
LARGEST, LARGEST_WITH_OUTLIERS = 200, 1e30
OUTLIERS = (-9999, 1e6, -1e9, 1e20)
NOISE, LEAST_NOISE = 2.0**-17, 1e-35


class UnsuitableError(Exception):
    """A step does not fit its operand, or its result is too large or too sensitive to compare."""


def need(condition):
    if not condition:
        raise UnsuitableError


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    value: np.ndarray  # float32 is held as float64.
    exact: bool = True  # Whether IEEE arithmetic decides its every bit.

    @property
    def shape(self):
        return self.value.shape

    @property
    def rank(self):
        return self.value.ndim


def stored(value):
    return value.astype(np.float32) if value.dtype == np.float64 else value


def info(name, value, dims=None):
    code = helper.np_dtype_to_tensor_dtype(stored(value).dtype)
    return helper.make_tensor_value_info(name, code, dims)


class Graph:
    def __init__(self, seed, original=None, noise=None):
        """`noise` draws numbers from -1 to 1 in a given shape, to disturb a copy of `original`."""
        self.original, self.noise, self.values, self.history = original, noise, {}, []
        self.rng = np.random.default_rng(seed)
        self.nodes, self.initializers, self.inputs, self.tensors = [], [], [], []
        self.names = 0
        self.special, self.empty = self.chance(0.25), self.chance(0.1)
        self.symbolic = self.pick(0, 0.3, 0.7)
        self.whole, self.holes, self.outliers = (self.chance(0.25) for _ in range(3))

    def need_of_values(self, condition):
        need(self.original or condition)

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def pick(self, *options):
        need(options)
        return options[self.rng.integers(len(options))]

    def below(self, limit):
        need(limit > 0)
        return int(self.rng.integers(limit))

    def size(self):
        return 0 if self.empty and self.chance(0.15) else self.pick(*SIZES)

    def tensor(self, value):
        value = np.asarray(value)
        need(value.size <= MOST_ELEMENTS and value.ndim <= 6)
        self.names += 1
        value = stored(value)
        return Tensor(f"t{self.names}", value.astype(float) if value.dtype == np.float32 else value)

    def constant(self, value):
        tensor = self.tensor(value)
        self.initializers.append(numpy_helper.from_array(stored(tensor.value), tensor.name))
        return tensor

    def integers(self, items):
        return self.constant(np.array(items, np.int64))

    def weights(self, shape, scale=1.0):
        value = self.rng.normal(size=shape)
        return self.constant(np.rint(value) if self.whole else value * scale)

    def input(self, shape):
        value = np.array(self.rng.normal(size=shape))
        if self.whole:  # These tie, and their sums are exact.
            value = np.array(np.rint(value * self.pick(1, 3)))
        if self.holes and self.chance(0.7):
            value[self._region(shape)] = 0
        if self.outliers and self.chance(0.7):
            value[self._region(shape)] = self.pick(*OUTLIERS)
        if self.special and value.size and self.chance(0.7):
            for _ in range(2):
                value.flat[self.below(value.size)] = self.pick(*SPECIAL)
        return self.feed(value)

    def _region(self, shape):
        """One element, or a box of them."""
        starts = [self.below(n or 1) for n in shape]
        if self.chance(0.3):
            return tuple(slice(start, start + 1) for start in starts)
        return tuple(
            self.pick(slice(None), slice(start, None), slice(start + 1)) for start in starts
        )

    def feed(self, value, fixed=()):
        """An input. A size's name may be true, missing, or shared with sizes that differ."""
        tensor = self.tensor(value)
        dims = [
            self.pick(f"n{n}", f"n{n}", f"n{n}", None, "any")
            if axis not in fixed and self.chance(self.symbolic)
            else n
            for axis, n in enumerate(tensor.shape)
        ]
        self.inputs.append((tensor, dims))
        return tensor

    def node(self, op_type, operands, value, *, terms=None, exact=True, sharp=False, **attributes):
        """`value` is the result, or a function of the operands' values. Operands may be numbers.

        A node that rounds gives the size of its `terms`. It is not `exact` if its last bits are
        open. A `sharp` one would magnify noise, which its operands must not really have.
        """
        operands = [x if isinstance(x, Tensor) else self.constant(float(x)) for x in operands]
        result = self.tensor(value(*(x.value for x in operands)) if callable(value) else value)
        value = self.values[result.name] = result.value
        if self.original and sharp:
            value = self.original.values[result.name]
        if self.original and terms is not None:
            noise = self.noise(value.shape) * (NOISE * np.abs(terms) + LEAST_NOISE)
            value = np.array(value + np.nan_to_num(noise, posinf=0, neginf=0))
        names = [x.name for x in operands]
        self.nodes.append(helper.make_node(op_type, names, [result.name], **attributes))
        return replace(result, value=value, exact=exact and all(x.exact for x in operands))

    def attempt(self, step, x):
        """Add a step on `x`, or nothing if it is unsuitable."""
        parts = (self.nodes, self.initializers, self.inputs, self.tensors)
        marks = [len(part) for part in parts]
        start = step, self.tensors.index(x), self.rng.bit_generator.state, self.names
        try:
            with np.errstate(all="ignore"):
                result = step(self, x)
            finite = result.value[np.isfinite(result.value)]
            largest = LARGEST_WITH_OUTLIERS if self.outliers else LARGEST
            self.need_of_values(finite.dtype.kind != "f" or np.all(np.abs(finite) < largest))
            self.tensors.append(result)
            self.history.append(start)
        except UnsuitableError:
            for part, mark in zip(parts, marks):
                del part[mark:]

    def repeat_original(self):
        self.tensors = self.original.tensors[:1]
        for step, position, state, names in self.original.history:
            self.rng.bit_generator.state, self.names = state, names
            self.attempt(step, self.tensors[position])

    def model(self, outputs):
        inputs = [info(x.name, x.value, dims) for x, dims in self.inputs]
        results = [info(x.name, x.value) for x in outputs]
        graph = helper.make_graph(self.nodes, "random", inputs, results, self.initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)

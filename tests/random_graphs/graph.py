"""An ONNX graph under construction, in which each tensor carries the value that it must have."""

from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 16, 17, 33)
SPECIAL = (np.nan, np.inf, -np.inf, 0.0, -0.0)
MOST_ELEMENTS = 20_000
LARGEST = 200


class UnsuitableError(Exception):
    """A step does not fit its operand, or its result is too large or too sensitive to compare."""


def need(condition):
    if not condition:
        raise UnsuitableError


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    value: np.ndarray  # float32 is held as float64.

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
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.initializers, self.inputs, self.tensors = [], [], [], []
        self.names = 0
        self.special, self.empty = self.chance(0.25), self.chance(0.1)
        self.symbolic = self.pick(0, 0.3, 0.7)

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
        return self.constant(self.rng.normal(size=shape) * scale)

    def input(self, shape):
        value = np.array(self.rng.normal(size=shape))
        if self.special and value.size and self.chance(0.7):
            for _ in range(2):
                value.flat[self.below(value.size)] = self.pick(*SPECIAL)
        return self.feed(value)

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

    def node(self, op_type, operands, value, **attributes):
        """`value` is the result, or a function of the operands' values. Operands may be numbers."""
        operands = [x if isinstance(x, Tensor) else self.constant(float(x)) for x in operands]
        result = self.tensor(value(*(x.value for x in operands)) if callable(value) else value)
        names = [x.name for x in operands]
        self.nodes.append(helper.make_node(op_type, names, [result.name], **attributes))
        return result

    def attempt(self, step, x):
        """Add a step on `x`, or nothing if it is unsuitable."""
        parts = (self.nodes, self.initializers, self.inputs, self.tensors)
        marks = [len(part) for part in parts]
        try:
            with np.errstate(all="ignore"):
                result = step(self, x)
            finite = result.value[np.isfinite(result.value)]
            need(finite.dtype.kind != "f" or np.all(np.abs(finite) < LARGEST))
            self.tensors.append(result)
        except UnsuitableError:
            for part, mark in zip(parts, marks):
                del part[mark:]

    def model(self, outputs):
        inputs = [info(x.name, x.value, dims) for x, dims in self.inputs]
        results = [info(x.name, x.value) for x in outputs]
        graph = helper.make_graph(self.nodes, "random", inputs, results, self.initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)

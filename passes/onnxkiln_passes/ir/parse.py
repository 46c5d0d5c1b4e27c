"""Reads the text that `text.print_function` writes.

A line is a call in Python's syntax, so `ast` splits it. Nothing in the text is ever run.
"""

from __future__ import annotations

import ast
import json
import math
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from . import (  # noqa: F401
    composites,
    decision_trees,
    irregular,
    primitives,
    quantization,
    recurrence,
    scalars,
    sizes,
)
from .dtypes import BY_NAME, Array, DType
from .errors import IRError, require
from .evaluate import settle, static
from .graph import Block, Function, Node, Type, Value
from .op import OPS, TensorOp
from .sizes import Poly, Size
from .verify import verify

LONGEST_LINE = 1 << 20
DEEPEST_REGION = 64
MOST_TERMS = 256  # Of a size's polynomial.
MOST_WEIGHTS = 1 << 26  # Elements, over all the `weights` lines.

_LINE = re.compile(r"(?:(%[^=]*) = )?(\w+)(\(.*\))")
_OPENING = re.compile(r"(func main|region)\((.*)\) \{")
# A string is matched so that what it holds is left alone.
_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*+"?)|%(\w+)|(?<=\w)\[\]|#.*')
_SIZE_FUNCTIONS: dict[object, Callable[[Size, Size], Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    "floordiv": sizes.floor_divide,
    "min": sizes.minimum,
    "max": sizes.maximum,
}
_FLOATS = {"inf": math.inf, "nan": math.nan}
# What Python and NumPy raise at text, operands or attributes of the wrong kind.
_MISFITS = (
    *(SyntaxError, RecursionError, MemoryError, ArithmeticError, LookupError),
    *(TypeError, ValueError, AttributeError, AssertionError, scalars.NotConstantError),
)


def parse_function(text: str) -> Function:
    """A verified program, or an `IRError`. `weights` hold seeded random numbers."""
    parser = _Parser(text)
    try:
        function = parser.function()
    except (IRError, *_MISFITS) as error:
        raise IRError(f"line {parser.number}: {error}") from error
    try:
        verify(function)
    except _MISFITS as error:
        raise IRError(f"an op cannot take its operands or attributes: {error}") from error
    return function


def _expression(source: str) -> Any:
    def token(match: re.Match[str]) -> str:
        # JSON spells a long character as two escapes, which Python would keep apart.
        if match[1]:
            return repr(json.loads(match[1]))
        return f"value_{match[2]}" if match[2] else "[()]"

    return ast.parse(_TOKEN.sub(token, source), mode="eval").body


class _Parser:
    def __init__(self, text: str) -> None:
        self.number, self.weights = 0, 0
        self.lines = self.read(text)
        self.line = ""
        self.values: dict[str, Value] = {}
        self.signed: set[str] = set()
        self.last_symbol = 0
        self.dtypes = {dtype.short: dtype for dtype in BY_NAME.values()}

    def read(self, text: str) -> Iterator[str]:
        for number, line in enumerate(text.split("\n"), 1):
            self.number = number
            require(len(line) <= LONGEST_LINE, f"a line has at most {LONGEST_LINE} characters")
            if line := _TOKEN.sub(lambda m: "" if m[0][0] == "#" else m[0], line).strip():
                yield line

    def advance(self) -> str:
        """The current line, after which the next one is current."""
        line, self.line = self.line, next(self.lines, "")
        return line

    def function(self) -> Function:
        self.advance()
        if self.line.startswith("signed "):
            self.signed = set(self.line.removeprefix("signed ").split(", "))
            self.advance()
        while self.line.startswith("weights "):
            for value in self.define(self.line.removeprefix("weights ")):
                value.data = self.random(value)
            self.advance()
        body = self.block("func main", 0)
        require(not self.line, "there is text after the function")
        return Function(body, self.last_symbol)

    def random(self, value: Value) -> Array:
        shape = static(value.shape)
        self.weights += math.prod(shape)
        require(self.weights <= MOST_WEIGHTS, f"weights have at most {MOST_WEIGHTS} elements")
        numbers = np.random.default_rng(len(self.values)).standard_normal(shape)
        numbers = numbers if value.dtype.is_float else np.abs(numbers * 4).astype(np.int64)
        return scalars.convert(np.asarray(numbers), BY_NAME["float64"], value.dtype)

    def block(self, keyword: str, depth: int) -> Block:
        require(depth <= DEEPEST_REGION, f"regions nest at most {DEEPEST_REGION} deep")
        opening = _OPENING.fullmatch(self.line)
        if not opening or opening[1] != keyword:
            raise IRError(f"expected `{keyword}(...) {{`")
        block = Block(self.define(opening[2]))
        self.advance()
        while self.line.split(" ")[0] != "return":
            block.nodes.append(self.node(depth))
        block.use([self.operand(x) for x in _expression(f"[{self.line[6:]}]").elts])
        self.advance()
        require(self.line == "}", "expected `}`")
        self.advance()
        return block

    def node(self, depth: int) -> Node:
        if not (line := _LINE.fullmatch(self.line)):
            raise IRError("expected an op or `return`")
        call, name = _expression(f"op{line[3]}"), line[2]
        require(isinstance(call.func, ast.Name), "expected one list of operands")
        attrs = {keyword.arg: self.attr(keyword.value) for keyword in call.keywords}
        require(None not in attrs, "an attribute has a name")
        if name in (*scalars.SCALARS, *scalars.CONVERSIONS):
            name, attrs = primitives.elementwise.name, attrs | {"fn": name}
        require(name in OPS, f"there is no op {name}")
        op, operands, results = OPS[name], [self.operand(x) for x in call.args], line[1] or ""
        if isinstance(op, TensorOp) and ":" not in results:  # Its type may be left out.
            node = Node(op, operands, attrs, [op.result_type(operands, attrs)])
            self.name(_expression(results), node.result)
        else:
            node = Node(op, operands, attrs, [])
            node.results = tuple(self.define(results))
            for result in node.results:
                result.producer = node
        self.advance()
        while self.line.startswith("region"):
            node.regions += (self.block("region", depth + 1),)
        return node

    def define(self, source: str) -> list[Value]:
        """The values of a list like `%a: f32[n], %b: i64[]`."""
        pairs = _expression("{" + source + "}")
        values = [Value(self.type(annotation)) for annotation in pairs.values]
        for name, value in zip(pairs.keys, values):
            self.name(name, value)
        return values

    def name(self, node: Any, value: Value) -> None:
        require(node.id.startswith("value_"), "a value's name starts with %")
        require(node.id not in self.values, "a value is defined twice")
        self.values[node.id] = value

    def type(self, node: Any) -> Type:
        match node:
            case ast.Subscript(ast.Name(name), shape) if name in self.dtypes:
                axes = shape.elts if isinstance(shape, ast.Tuple) else [shape]
                return Type(self.dtypes[name], tuple(map(self.size, axes)))
        raise IRError("expected a type")

    def operand(self, node: Any) -> Value:
        if isinstance(node, ast.Name):
            require(node.id in self.values, f"{node.id.replace('value_', '%')} is not defined")
            return self.values[node.id]
        type_ = self.type(node.func)
        items = [self.element(item, type_.dtype) for item in node.args]
        symbolic = any(isinstance(item, Poly) for item in items)
        data = settle(np.array(items, object if symbolic else type_.dtype.storage), type_.dtype)
        shape = static(type_.shape)
        repeats = len(items) == 1 and not symbolic
        return Value(
            type_, data=np.broadcast_to(data[0], shape) if repeats else data.reshape(shape)
        )

    def element(self, node: Any, dtype: DType) -> Any:
        match node:
            case ast.Call(ast.Name("bits"), [ast.Constant(int(bits))]):
                return np.array(bits, f"u{dtype.itemsize}").view(dtype.storage)
        item = self.attr(node)
        kinds = int | float if dtype.storage.kind == "f" else int | Poly
        require(isinstance(item, kinds), f"an element is not of type {dtype}")
        return item

    def attr(self, node: Any) -> Any:
        match node:
            case ast.List(items):
                return tuple(map(self.attr, items))
            case ast.Constant(int() | float() | str() | None as constant):
                return constant
            case ast.Name(name) if name in self.dtypes or name in _FLOATS:
                return self.dtypes.get(name) or _FLOATS[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -self.attr(operand)
        return self.size(node)

    def size(self, node: Any) -> Size:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                if numbered := re.fullmatch(r"[dz]([0-9]+)", name):
                    self.last_symbol = max(self.last_symbol, int(numbered[1]))
                return sizes.symbol(name, signed=name in self.signed)
            case ast.UnaryOp(ast.USub(), operand):
                return -self.size(operand)
            case ast.BinOp(left, op, right) if type(op) in _SIZE_FUNCTIONS:
                function = _SIZE_FUNCTIONS[type(op)]
            case ast.Call(ast.Name(name), [left, right], []) if name in _SIZE_FUNCTIONS:
                function = _SIZE_FUNCTIONS[name]
            case _:
                raise IRError("expected a size")
        size = function(self.size(left), self.size(right))
        require(len(sizes.terms(size)) <= MOST_TERMS, f"a size has at most {MOST_TERMS} terms")
        return size

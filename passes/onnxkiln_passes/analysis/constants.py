"""Values that are known when compiling: constants, and ops on them that were left unfolded."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Hashable, Mapping
from functools import cache
from weakref import WeakKeyDictionary

import numpy as np

from ..ir import composites
from ..ir import primitives as p
from ..ir.dtypes import Array
from ..ir.evaluate import static
from ..ir.expr import Buffer, Formula
from ..ir.graph import Node, Value
from ..ir.op import FormulaOp, TensorOp, is_literal
from ..ir.term import free_symbols
from ..patterns import made_by

# Constants up to this size are compared by content, and copied freely.
SMALL_BYTES = 1 << 16
# Looking further up than this for a constant's leaves would make passes quadratic.
_LONGEST_DECODE = 64

_SHORTEST_ROW, _SMALLEST_TABLE = 8, 4096  # In elements.

MOVEMENT = (p.reshape, p.relabel, p.transpose, p.broadcast, p.slice, p.window)

WEIGHTED = (p.matmul, p.conv, composites.grouped_matmul)

_KEYS: WeakKeyDictionary[Value, Hashable] = WeakKeyDictionary()


def sources(x: Value) -> list[Value] | None:
    """`x` and every value that it is made from, if all are numbers known when compiling."""
    found, seen = [x], {x}
    for value in found:
        node = value.producer
        if value.data is not None and value.data.dtype != object:
            continue
        if not node or not isinstance(node.op, TensorOp) or len(found) > _LONGEST_DECODE:
            return None
        if not all(isinstance(size, int) for size in value.shape):
            return None
        found += [operand for operand in dict.fromkeys(node.operands) if operand not in seen]
        seen.update(node.operands)
    nodes = [value.producer for value in found if value.producer]
    return None if any(free_symbols(tuple(node.attrs.values())) for node in nodes) else found


def is_known(x: Value) -> bool:
    return sources(x) is not None


def computed(x: Value) -> Array:
    """The numbers of a value that `is_known`."""
    data = _as_constant(x, {}).data
    assert data is not None
    return data


def _as_constant(x: Value, done: dict[Value, Value]) -> Value:
    if (node := x.producer) and x not in done:
        assert isinstance(node.op, TensorOp)
        operands = [_as_constant(operand, done) for operand in node.operands]
        done[x] = Value(x.type, data=node.op.compute(operands, node.attrs))
    return done.get(x, x)


def formula_of(x: Value, bound: Mapping[Value, Value]) -> tuple[Formula, dict[Buffer, Array]]:
    """To compute only a part of a known value. `bound` gives the constant behind a parameter."""
    arrays: dict[Buffer, Array] = {}

    @cache
    def formula(x: Value) -> Formula:
        if (node := x.producer) and isinstance(node.op, FormulaOp):
            return node.op.formula(list(map(formula, node.operands)), node.attrs)
        buffer, data = Buffer(f"leaf{len(arrays)}", x.dtype, x.shape), bound.get(x, x).data
        arrays[buffer] = computed(x) if data is None else data
        return Formula.of(buffer)

    return formula(x), arrays


def stored_bytes(x: Value) -> int:
    assert isinstance(x.count, int)
    return x.dtype.itemsize * (1 if is_literal(x) else x.count)


def is_packed(x: Value) -> bool:
    """Whether a constant is a table of half-precision or quantised numbers."""
    narrow = x.dtype.itemsize < 4 and x.dtype.kind != "bool"
    table = sum(size != 1 for size in x.shape) > 1
    return x.data is not None and narrow and table and not is_literal(x)


def is_plain_weight(x: Value) -> bool:
    """Whether `x` is known, and need not be decoded from a smaller type."""
    found = sources(x)
    return found is not None and not any(map(is_packed, found))


def before_widening(x: Value) -> Value:
    """The 16-bit floats that `x` is a cast of, or else `x`."""
    cast = made_by(x, "cast")
    return cast.operands[0] if cast and cast.operands[0].dtype.kind == "half" else x


def is_table(param: Value, constants: Collection[Value]) -> bool:
    """Whether a kernel's constant is a large matrix whose rows a run picks, or adds to others."""

    def varies(x: Value) -> bool:
        if x.producer:
            return any(map(varies, x.producer.operands))
        return x.data is None and x not in constants

    def reads_rows(user: object) -> bool:
        match user:
            case Node(p.gather, [_, indices], {"axis": 0}):
                return varies(indices)
            case Node(_, operands, {"fn": "add"}):  # As embeddings of positions are.
                return any(map(varies, operands))
        return False

    if param.rank != 2 or not param.dtype.is_float or param.dtype.itemsize > 4:
        return False
    rows, length = static(param.shape)
    large = length >= _SHORTEST_ROW and rows * length >= _SMALLEST_TABLE
    return large and all(map(reads_rows, param.users))


def feeds_weights(x: Value) -> bool:
    """Whether `x` is on its way to being the weights of a matmul or convolution."""
    reached = [x]
    for value in reached:
        for user in value.users:
            if not isinstance(user, Node) or len(reached) > _LONGEST_DECODE:
                continue
            if user.op in WEIGHTED and user.operands[1] is value:
                return True
            if user.op in (*MOVEMENT, p.elementwise, p.concat, p.pad) and is_known(user.result):
                reached.append(user.result)
    return False


def identity_of(x: Value) -> Hashable:
    """Equal only for equal constants. It never reads a large one, and is valid while `x` lives."""
    data = x.data
    assert data is not None
    if x not in _KEYS:
        content: Hashable
        if data.dtype == object:
            content = tuple(data.flat)
        elif is_literal(x):
            content = data.flat[:1].tobytes()
        elif data.nbytes <= SMALL_BYTES:
            content = hashlib.sha256(np.ascontiguousarray(data).data).hexdigest()
        else:
            content = (data.ctypes.data, data.strides)
        _KEYS[x] = (x.type, data.dtype == object, content)
    return _KEYS[x]

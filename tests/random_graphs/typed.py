"""Steps on integers, bools and floats of every width, whose results are exact. Integers wrap."""

import numpy as np

from . import basic
from .graph import info, need, stored

NAMES = "bool int8 uint8 int16 uint16 int32 int32 uint32 int64 int64 uint64 float16 float16 float32"
TYPES = [np.dtype(name) for name in NAMES.split()]


def _divide(a, b):
    need(b.all() and not np.any(b == -1))
    return (a - np.fmod(a, b)) // b


def _modulo(a, b):
    need(b.all() and not np.any(b == -1))
    return a % b


# Each operator, with the kinds of NumPy type that it takes.
UNARY = {
    "Abs": ("if", np.abs),
    "Neg": ("if", np.negative),
    "Sign": ("iuf", np.sign),
    "Relu": ("if", lambda x: np.maximum(x, 0)),
    "Floor": ("f", np.floor),
    "Round": ("f", np.rint),
    "BitwiseNot": ("iu", np.invert),
    "Not": ("b", np.invert),
}
BINARY = {
    "Add": ("iuf", np.add),
    "Sub": ("iuf", np.subtract),
    "Mul": ("iuf", np.multiply),
    "Max": ("iuf", np.maximum),
    "Min": ("iuf", np.minimum),
    "Div": ("iu", _divide),
    "Mod": ("iu", _modulo),
    "BitwiseAnd": ("iu", np.bitwise_and),
    "BitwiseOr": ("iu", np.bitwise_or),
    "BitwiseXor": ("iu", np.bitwise_xor),
    "And": ("b", np.bitwise_and),
    "Or": ("b", np.bitwise_or),
    "Xor": ("b", np.bitwise_xor),
    "Less": ("iuf", np.less),
    "GreaterOrEqual": ("iuf", np.greater_equal),
    "Equal": ("biuf", np.equal),
}


def dtype_of(x):
    return stored(x.value).dtype


def numbers(g, shape, dtype):
    """Small ones, or now and then any that an integer type holds."""
    if dtype.kind in "iu" and g.chance(0.3):
        return g.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
    least, end, step = {"b": (0, 2, 1), "u": (0, 5, 1), "i": (-4, 5, 1), "f": (-4, 5, 0.5)}[
        dtype.kind
    ]
    return np.asarray(g.rng.integers(least, end, shape) * step, dtype)


def _fresh(g, shape, dtype):
    return g.pick(g.feed, g.constant)(numbers(g, shape, dtype))


def _partner(g, x, dtype):
    earlier = [y for y in g.tensors if y.shape == x.shape and dtype_of(y) == dtype]
    if earlier and g.chance(0.4):
        return g.pick(*earlier)
    return _fresh(g, g.pick([], basic.smaller(g, x.shape), x.shape), dtype)


def _exact(g, op_type, operands, function, **attributes):
    """A float result must be one that float16 holds, or rounding would decide it."""
    wide = [x.value.astype(float) if x.value.dtype.kind == "f" else x.value for x in operands]
    value = np.asarray(function(*wide))
    if value.dtype.kind == "f":
        need(np.array_equal(value, value.astype(np.float16)))
        value = value.astype(dtype_of(operands[0]))
    return g.node(op_type, operands, value, **attributes)


def _one_of(g, table, *operands):
    name = g.pick(*(name for name in table if dtype_of(operands[0]).kind in table[name][0]))
    return _exact(g, name, operands, table[name][1])


def unary(g, x):
    return _one_of(g, UNARY, x)


def binary(g, x):
    return _one_of(g, BINARY, *[x, _partner(g, x, dtype_of(x))][:: g.pick(1, 1, -1)])


def shift(g, x):
    need(x.value.dtype.kind == "u")
    amount = g.pick(g.feed, g.constant)(x.value.dtype.type(g.below(8 * x.value.itemsize)))
    direction, function = g.pick(("LEFT", np.left_shift), ("RIGHT", np.right_shift))
    return g.node("BitShift", [x, amount], function, direction=direction)


def cast(g, x):
    to = g.pick(*TYPES)
    if "f" in (to.kind, x.value.dtype.kind) and to.kind != "b":
        wide = x.value.astype(float)
        need(np.all((wide < 128) & (wide > (-1 if to.kind == "u" else -128))))
    value = x.value.astype(to)
    return g.node("Cast", [x], value, to=info("", value).type.tensor_type.elem_type)


def where(g, x):
    condition = _partner(g, x, np.dtype(bool))
    sides = [x, _partner(g, x, dtype_of(x))][:: g.pick(1, -1)]
    return g.node("Where", [condition, *sides], np.where)


def reduce(g, x):
    axis, keep = g.below(x.rank), g.below(2)
    need(x.shape[axis] and x.value.dtype.kind != "b")
    how = {"axis": axis, "keepdims": bool(keep)}
    name, function = g.pick(
        ("ReduceSum", lambda x, _: x.sum(dtype=x.dtype, **how)),
        ("ReduceMax", lambda x, _: x.max(**how)),
        ("ReduceMin", lambda x, _: x.min(**how)),
        ("ArgMax", lambda x: x.argmax(**how)),
    )
    if name == "ArgMax":
        return _exact(g, name, [x], function, axis=axis, keepdims=keep)
    return _exact(g, name, [x, g.integers([axis])], function, keepdims=keep)


def cumulate(g, x):
    need(x.value.dtype.kind != "b")
    axis = g.integers(g.below(x.rank))
    return _exact(g, "CumSum", [x, axis], lambda x, axis: x.cumsum(axis, x.dtype))


def matmul(g, x):
    need(x.rank and (x.value.dtype.kind == "f" or x.value.itemsize >= 4))
    return _exact(g, "MatMul", [x, _fresh(g, [x.shape[-1], g.size()], dtype_of(x))], np.matmul)


def concat(g, x):
    axis = g.below(x.rank)
    other = _fresh(g, [g.size() if a == axis else n for a, n in enumerate(x.shape)], dtype_of(x))
    parts = [x, other][:: g.pick(1, -1)]
    return g.node("Concat", parts, lambda *xs: np.concatenate(xs, axis), axis=axis)


def pad(g, x):
    need(x.rank)
    pads, fill = g.rng.integers(0, 3, (x.rank, 2)), _fresh(g, [], dtype_of(x))
    value = np.full(x.shape + pads.sum(1), fill.value)
    value[tuple(slice(before, before + n) for before, n in zip(pads[:, 0], x.shape))] = x.value
    return g.node("Pad", [x, g.integers(pads.T.ravel()), fill], value)


STEPS = (
    *(binary, binary, cast) * 2,
    *(unary, shift, where, reduce, cumulate, matmul, concat, pad),
    *(basic.transpose, basic.reshape, basic.expand, basic.slice_, basic.gather),
)

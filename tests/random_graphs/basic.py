"""Steps of one operator: arithmetic, movement and reductions. NumPy gives each result."""

import math

import numpy as np

from .graph import Tensor, need

UNARY = {
    "Relu": lambda x: np.maximum(x, 0),
    "Neg": np.negative,
    "Abs": np.abs,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": np.tanh,
    "Erf": np.vectorize(math.erf, [float]),
    "Exp": np.exp,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "IsNaN": np.isnan,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
}
BINARY = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Max": np.maximum,
    "Min": np.minimum,
    "Div": np.divide,
    "Pow": np.power,
    "MatMul": np.matmul,
    "Where": np.where,
    "Less": np.less,
    "Equal": np.equal,
    "GreaterOrEqual": np.greater_equal,
}
REDUCTIONS = {
    "ReduceSum": np.sum,
    "ReduceMean": lambda x, **how: (
        np.sum(x, **how) / max(1, math.prod(x.shape[a] for a in how["axis"]))
    ),
    "ReduceMax": lambda x, **how: np.max(x, initial=-np.inf, **how),
    "ReduceMin": lambda x, **how: np.min(x, initial=np.inf, **how),
}


APPROXIMATE = ("Sigmoid", "Tanh", "Erf", "Exp", "Pow", "Sqrt", "Reciprocal")


def sums_exactly(terms, *operands):
    """Whether a sum is the same in any order."""
    whole = all(np.array_equal(x.value, np.rint(x.value)) for x in operands)
    return whole and bool(np.all(terms < 2**24))


def apply(g, op_type, *operands, sharp=False):
    operands = [x if isinstance(x, Tensor) else g.constant(float(x)) for x in operands]
    function, values = (UNARY | BINARY)[op_type], [x.value for x in operands]
    terms, exact = None, op_type not in APPROXIMATE
    if op_type in ("Add", "Sub"):
        terms = sum(map(np.abs, values))
    elif op_type == "MatMul":
        terms = function(*map(np.abs, values))
        exact = sums_exactly(terms, *operands)
    elif op_type in ("Mul", "Div", *APPROXIMATE):
        terms = function(*values)
    return g.node(op_type, operands, function, terms=terms, exact=exact, sharp=sharp)


def reduced(g, op_type, x, axes, keep=True):
    value, terms = (
        REDUCTIONS[op_type](y, axis=tuple(axes), keepdims=keep) for y in (x.value, abs(x.value))
    )
    sums = op_type in ("ReduceSum", "ReduceMean")
    rounding = {"terms": terms, "exact": sums_exactly(abs(x.value).sum(), x)} if sums else {}
    return g.node(op_type, [x, g.integers(axes)], value, keepdims=int(keep), **rounding)


def permuted(g, x, perm):
    return g.node("Transpose", [x], x.value.transpose(perm), perm=[int(a) for a in perm])


def shape_of(g, x, shape):
    """As an exporter writes it: a size that `x` has at the same place is read from `x`."""
    if not shape or g.chance(0.3):
        return g.integers(shape)
    sizes = g.node("Shape", [x], np.array(x.shape, np.int64))
    parts = []
    for axis, size in enumerate(shape):
        same = [a for a in (axis, axis - len(shape) + x.rank) if 0 <= a < x.rank]
        same = [a for a in same if x.shape[a] == size]
        parts.append(
            g.node("Gather", [sizes, g.integers(same[:1])], [size]) if same else g.integers([size])
        )
    return g.node("Concat", parts, np.array(shape, np.int64), axis=0)


def reshaped(g, x, shape):
    value, shape = x.value.reshape(shape), list(shape)
    if value.size and shape and -1 not in shape and g.chance(0.5):
        shape[g.below(len(shape))] = -1
    return g.node("Reshape", [x, shape_of(g, x, shape)], value, allowzero=int(not value.size))


def expanded(g, x, shape):
    value = np.broadcast_to(x.value, np.broadcast_shapes(x.shape, tuple(shape)))
    return g.node("Expand", [x, shape_of(g, x, list(shape))], value)


def smaller(g, shape):
    """A shape that broadcasts to `shape`."""
    return [1 if g.chance(0.4) else n for n in shape[g.pick(0, g.below(len(shape) + 1)) :]]


def partner(g, x):
    """An earlier tensor, a new input or a constant, which broadcasts with `x`."""
    earlier = [
        y
        for y in g.tensors
        if all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1]))
    ]
    return g.pick(
        lambda: g.pick(*earlier),
        lambda: g.pick(*earlier),
        lambda: g.input(smaller(g, [g.size() if n == 1 else n for n in x.shape])),
        lambda: g.weights(smaller(g, x.shape)),
        lambda: g.constant(g.pick(0.0, -0.0, 1.0, -1.0, 0.5, 3.0, np.inf if g.special else 2.0)),
    )()


def unary(g, x):
    return apply(g, g.pick("Relu", "Relu", "Neg", "Abs", "Sigmoid", "Tanh", "Erf", "Exp"), x)


def binary(g, x):
    operands = [x, partner(g, x)][:: g.pick(1, 1, -1)]
    return apply(g, g.pick("Add", "Add", "Sub", "Mul", "Mul", "Max", "Min"), *operands)


def is_clear(g, distance, *operands, margin=1e-3):
    """Whether no rounding error could take a value across a step this far away."""
    far = not g.outliers and not np.any(np.abs(distance) < margin)
    return far or all(x.exact for x in operands)


def arithmetic(g, x):
    """Scales and shifts, of the kind that passes like to fold, perhaps after a count."""
    if g.whole and x.rank and g.chance(0.6):
        x = apply(g, "MatMul", x, g.weights([x.shape[-1], g.size()]))
    for _ in range(g.below(4)):
        amounts = g.rng.choice([3, 7, 10, 0.1, 0.3, -5], g.pick((), x.shape[-1:]))
        x = apply(g, g.pick("Mul", "Div", "Add"), x, g.constant(amounts))
    return x


def rounded(g, x):
    x, op_type = arithmetic(g, x), g.pick("Floor", "Ceil", "Round", "Cast")
    shifted = x.value + 0.5 * (op_type == "Round")
    g.need_of_values(is_clear(g, shifted - np.rint(shifted), x))
    if op_type != "Cast":
        return apply(g, op_type, x, sharp=True)
    g.need_of_values(np.all(np.abs(x.value) < 2**24))
    whole = g.node("Cast", [x], x.value.astype(np.int32), to=6, sharp=True)
    return g.node("Cast", [whole], whole.value.astype(float), to=1)


def difference_of_squares(g, x):
    """Where the two tie, it is zero and has a root."""
    g.need_of_values(x.exact)
    y = apply(g, "Min", apply(g, "Abs", x), apply(g, "Abs", g.input(smaller(g, x.shape))))
    difference = apply(g, "Sub", apply(g, "Mul", x, x), apply(g, "Mul", y, y))
    return apply(g, "Sqrt", difference, sharp=True)


def divide(g, x):
    y = partner(g, x)
    g.need_of_values(is_clear(g, y.value, y, margin=0.05) and not np.any(np.abs(y.value) < 0.05))
    return apply(g, "Div", x, y)


def power(g, x):
    return apply(g, "Pow", x, g.pick(1, 2, 3, 4))


def where(g, x):
    x = arithmetic(g, x)
    y = partner(g, x)
    g.need_of_values(is_clear(g, x.value - y.value, x, y))
    condition = apply(g, g.pick("Less", "Equal", "GreaterOrEqual"), x, y, sharp=True)
    return apply(g, "Where", condition, *[x, g.pick(y, 0, 1)][:: g.pick(1, -1)])


def transpose(g, x):
    need(x.rank > 1)
    return permuted(g, x, g.rng.permutation(x.rank))


def reshape(g, x):
    shape = list(x.shape)
    for _ in range(g.pick(1, 1, 2)):
        axis = g.below(len(shape) + 1)
        if axis == len(shape) or g.chance(0.2):
            shape.insert(axis, 1)
        elif g.chance(0.5):
            shape[axis : axis + 2] = [math.prod(shape[axis : axis + 2])]
        else:
            part = g.pick(*(k for k in range(1, 9) if shape[axis] % k == 0))
            shape[axis : axis + 1] = [part, shape[axis] // part][:: g.pick(1, -1)]
    return reshaped(g, x, shape)


def expand(g, x):
    shape = [g.size() if n == 1 else g.pick(n, 1) for n in x.shape]
    return expanded(g, x, [g.pick(1, 2)] * g.below(2) + shape)


def slice_(g, x):
    axis, step = g.below(x.rank), g.pick(1, 1, 1, 2, -1)
    start = g.pick(0, 0, 1, -1, -2, g.below(x.shape[axis] + 1))
    end = g.pick(99, -1, start + 1, start + 3) if step > 0 else -99
    need(step > 0 or start >= -x.shape[axis])  # ONNX clamps this start, and NumPy does not.
    value = x.value[(slice(None),) * axis + (slice(start, end, step),)]
    need(value.size or g.empty)
    return g.node("Slice", [x, *(g.integers([n]) for n in (start, end, axis, step))], value)


def pad(g, x):
    need(x.rank)
    pads = [(g.below(3), g.below(3)) if a > 1 or g.chance(0.2) else (0, 0) for a in range(x.rank)]
    mode, fill = g.pick("constant", "constant", "edge", "reflect"), g.pick(0.0, 0.0, 1.5)
    need(mode == "constant" or all(n > max(pair) for n, pair in zip(x.shape, pads)))
    value = np.pad(x.value, pads, mode, **({"constant_values": fill} if mode == "constant" else {}))
    return g.node("Pad", [x, g.integers(np.transpose(pads).ravel()), fill], value, mode=mode)


def concat(g, x):
    axis = g.below(x.rank)
    rest = np.delete(x.shape, axis).tolist()
    fitting = [
        y for y in g.tensors if y.rank == x.rank and np.delete(y.shape, axis).tolist() == rest
    ]
    fresh = g.pick(g.input, g.weights)([*rest[:axis], g.size(), *rest[axis:]])
    parts = [x, *(g.pick(fresh, *fitting) for _ in range(g.pick(1, 2)))][:: g.pick(1, -1)]
    return g.node("Concat", parts, lambda *xs: np.concatenate(xs, axis), axis=axis)


def gather(g, x):
    axis = g.below(x.rank)
    need(size := x.shape[axis])
    indices = g.rng.integers(-size, size, g.pick((), (), (1,), (2,), (3,), (2, 2)))
    source = g.pick(g.integers, g.integers, g.feed)(indices)
    return g.node("Gather", [x, source], np.take(x.value, indices, axis), axis=axis)


def reduce(g, x):
    axes = sorted({g.below(x.rank) for _ in range(g.pick(1, 2, 3))})
    return reduced(g, g.pick(*REDUCTIONS), x, axes, g.chance(0.6))


def cumulate(g, x):
    axis = g.below(x.rank)
    value, terms = np.cumsum(x.value, axis), np.cumsum(abs(x.value), axis)
    return g.node("CumSum", [x, g.integers(axis)], value, terms=terms, exact=sums_exactly(terms, x))


STEPS = (
    *(unary, binary, transpose, reshape) * 2,
    *(binary, divide, power, where, expand, slice_, pad, concat, gather, reduce, cumulate),
    *(rounded, rounded, where, difference_of_squares),
)

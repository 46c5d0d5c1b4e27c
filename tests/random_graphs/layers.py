"""Steps that are layers of a network, in the ways that exporters spell them."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper

from .basic import (
    apply,
    binary,
    expanded,
    permuted,
    reduced,
    reshaped,
    smaller,
    sums_exactly,
    unary,
)
from .graph import NOISE, info, need

EPSILON = 1 / 64  # Large, so that a norm does not magnify rounding errors.


def linear(g, x):
    """One to three products of the same input. All but the last are left for later steps."""
    need(x.rank)
    for _ in range(g.pick(1, 1, 2, 3)):
        depth, width = x.shape[-1], g.size()
        y = apply(g, "MatMul", x, g.weights([depth, width], (depth + 1) ** -0.5))
        for op_type in g.pick((), ("Add",), ("Add",), ("Mul", "Add"), ("Add", "Mul", "Sub")):
            y = apply(g, op_type, y, g.weights(g.pick([width], [width], [])))
        g.tensors.append(y)
    return y


def matmul(g, x):
    need(x.rank > 1)
    return apply(g, "MatMul", x, g.input([*smaller(g, x.shape[:-2]), x.shape[-1], g.size()]))


def _windows(g, x, fill, dilate):
    """[N, C, *places, *taps], and the attributes that say so."""
    need(3 <= x.rank <= 5 and all(x.shape[1:]))
    count, size = x.rank - 2, g.pick(1, 2, 3, 3, 5)
    kernel = [g.pick(size, size, size, 1) for _ in range(count)]
    strides, dilations = [g.pick(1, 1, 2)] * count, [g.pick(1, 1, 2) if dilate else 1] * count
    pads = [g.pick((0, 0), (k // 2, k // 2), (k // 2, k // 2), (0, k - 1)) for k in kernel]
    padded = np.pad(x.value, [(0, 0), (0, 0), *pads], constant_values=fill)
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations)]
    need(all(n >= span for n, span in zip(padded.shape[2:], spans)))
    view = sliding_window_view(padded, spans, tuple(range(2, x.rank)))
    view = view[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]
    attributes = {
        "kernel_shape": kernel,
        "strides": strides,
        "pads": np.transpose(pads).ravel().tolist(),
    }
    return view, attributes | ({"dilations": dilations} if dilate else {})


def conv(g, x):
    view, attributes = _windows(g, x, 0, dilate=True)
    (batch, channels), kernel = x.shape[:2], attributes["kernel_shape"]
    groups = g.pick(1, 1, 1, channels, math.gcd(channels, 2))
    width, depth, taps = (
        g.pick(1, 2) if groups > 2 else g.pick(2, 4, 5, 8, 16, 19, 48),
        channels // groups,
        math.prod(kernel),
    )
    w = g.weights([groups * width, depth, *kernel], (depth * taps) ** -0.5)
    places = view.shape[2 : x.rank]
    columns = view.reshape(batch, groups, depth, math.prod(places), taps)
    bias = [g.weights([groups * width])] * g.below(2)

    def convolved(part):
        filters = w.value.reshape(groups, width, depth, taps)
        sums = np.einsum("ngcpt,goct->ngop", part(columns), part(filters))
        shifts = (part(b.value).reshape(-1, *[1] * len(places)) for b in bias)
        return sums.reshape(batch, groups * width, *places) + sum(shifts)

    terms = convolved(np.abs)
    rounding = {"terms": terms, "exact": sums_exactly(terms, x, w, *bias)}
    return g.node(
        "Conv", [x, w, *bias], convolved(np.asarray), group=groups, **attributes, **rounding
    )


def pool(g, x):
    op_type, fill, combine = g.pick(("MaxPool", -np.inf, np.max), ("AveragePool", 0, np.mean))
    view, attributes = _windows(g, x, fill, dilate=False)
    taps = tuple(range(x.rank, view.ndim))
    if op_type == "AveragePool":
        attributes |= {"count_include_pad": 1, "terms": abs(view).mean(taps), "exact": False}
    return g.node(op_type, [x], combine(view, taps), **attributes)


def batch_norm(g, x):
    need(x.rank > 1)
    parameters = [
        *(g.weights(x.shape[1:2]) for _ in range(3)),
        g.constant(g.rng.uniform(1, 2, x.shape[1])),
    ]
    scale, bias, mean, variance = (
        y.value.reshape(x.shape[1], *[1] * (x.rank - 2)) for y in parameters
    )
    value = (x.value - mean) / np.sqrt(variance + EPSILON) * scale + bias
    rounding = {"terms": (abs(x.value) + abs(mean)) * abs(scale) + abs(bias), "exact": False}
    return g.node("BatchNormalization", [x, *parameters], value, epsilon=EPSILON, **rounding)


def _normalized(x, axes):
    """The result, and the size of its terms."""
    centred = x - x.mean(axes, keepdims=True)
    deviation = np.sqrt((centred**2).mean(axes, keepdims=True) + EPSILON)
    return centred / deviation, (abs(x) + abs(x).mean(axes, keepdims=True)) / deviation


def group_norm(g, x):
    need(x.rank > 2 and x.value.size)
    groups = g.pick(*(k for k in (1, 2, 4, x.shape[1]) if x.shape[1] % k == 0))
    y = reshaped(g, x, [x.shape[0], groups, -1])
    operands = [y, g.constant(np.ones(groups)), g.constant(np.zeros(groups))]
    value, terms = _normalized(y.value, 2)
    g.need_of_values(not np.any(abs(y.value) > 1e15))  # Or its squares overflow.
    g.need_of_values(not np.any(terms * NOISE > 0.1))  # Or rounding alone decides the result.
    y = g.node("InstanceNormalization", operands, value, epsilon=EPSILON, terms=terms, exact=False)
    return reshaped(g, y, x.shape)


def norm(g, x):
    """A layer norm or an RMS norm. Now and then the two means take different axes."""
    axes = g.pick([x.rank - 1], [x.rank - 1], [g.below(x.rank)])
    if g.chance(0.6):
        x = apply(g, "Sub", x, reduced(g, "ReduceMean", x, g.pick(*[axes] * 5, [0])))
    square = g.pick(lambda: apply(g, "Pow", x, 2), lambda: apply(g, "Mul", x, x))()
    root = apply(g, "Sqrt", apply(g, "Add", reduced(g, "ReduceMean", square, axes), EPSILON))
    g.tensors += [g.pick(x, root)] * g.chance(0.2)
    if g.chance(0.5):
        return apply(g, "Div", x, root)
    return apply(g, "Mul", x, apply(g, "Reciprocal", root))


def gelu(g, x):
    if g.chance(0.5):
        curve = apply(g, "Erf", apply(g, "Div", x, g.pick(2**0.5, 2**0.5, 1.4)))
    else:
        cubic = apply(g, "Add", x, apply(g, "Mul", 0.044715, apply(g, "Pow", x, 3)))
        curve = apply(g, "Tanh", apply(g, "Mul", cubic, (2 / math.pi) ** 0.5))
    first, second, third = g.pick((0, 1, 2), (0, 2, 1), (1, 2, 0))
    factors = (x, apply(g, "Add", curve, 1), 0.5)
    return apply(g, "Mul", apply(g, "Mul", factors[first], factors[second]), factors[third])


def softmax(g, x, axis=None):
    axis = g.below(x.rank) if axis is None else axis
    if g.chance(0.3):
        weights = apply(g, "Exp", apply(g, "Sub", x, reduced(g, "ReduceMax", x, [axis])))
        return apply(g, "Div", weights, reduced(g, "ReduceSum", weights, [axis]))
    weights = np.exp(x.value - x.value.max(axis, keepdims=True, initial=-np.inf))
    value = weights / weights.sum(axis, keepdims=True)
    return g.node("Softmax", [x], value, axis=axis, terms=value, exact=False)


def _masked(g, scores):
    shape = smaller(g, scores.shape)
    keep = np.array(g.rng.random(shape) < 0.7)
    fill = g.pick(-np.inf, -30.0, 0.5, *[-1e4, -1e10, float(np.finfo("f4").min)] * g.outliers)
    source = g.pick(g.feed, g.constant)
    return g.pick(
        lambda: apply(g, "Add", scores, source(np.where(keep, g.rng.normal(size=shape), fill))),
        lambda: apply(g, "Where", source(keep), scores, fill),
        lambda: apply(g, "Where", source(~keep), fill, scores),
        lambda: apply(g, g.pick("Mul", "Div"), scores, g.pick(0.7, 2)),
        lambda: apply(g, "Mul", apply(g, "Tanh", scores), 3),
    )()


def masked_softmax(g, x):
    for _ in range(g.pick(1, 2, 3)):
        x = _masked(g, x)
    return softmax(g, x)


def attention(g, q):
    need(q.rank in (3, 4))
    *lead, _, depth = q.shape
    length, groups = g.size(), g.pick(1, math.gcd(lead[-1], 2), lead[-1])
    need(groups)

    def heads(width):
        x = g.input([*lead[:-1], lead[-1] // groups, length, width])
        if groups == 1:
            return x
        x = reshaped(g, x, [*x.shape[:-2], 1, length, width])
        return reshaped(g, expanded(g, x, [groups, 1, 1]), [*lead, length, width])

    def batched(x, flat):
        shape = (*([math.prod(lead)] if flat else lead), *x.shape[-2:])
        return x if shape == x.shape else reshaped(g, x, shape)

    k, v = heads(depth), heads(g.pick(depth, g.size()))
    first, middle, last = (g.chance(0.3) for _ in range(3))
    q, k = (batched(apply(g, "Mul", x, 0.6) if g.chance(0.4) else x, first) for x in (q, k))
    k = permuted(g, k, [*range(k.rank - 2), k.rank - 1, k.rank - 2])
    scores = batched(apply(g, "MatMul", q, k), middle)
    for _ in range(g.below(4)):
        scores = _masked(g, scores)
    scores = batched(scores, g.pick(middle, last))
    weights = softmax(g, scores, g.pick(*[scores.rank - 1] * 7, scores.rank - 2))
    if g.chance(0.3):
        weights = apply(g, "Where", apply(g, "IsNaN", weights), 0, weights)
    g.tensors += [weights] * g.chance(0.1)
    return apply(g, "MatMul", batched(weights, last), batched(v, last))


def shuffle(g, x):
    """A channel shuffle, depth-to-space or space-to-depth."""
    need(x.rank == 4 and x.value.size)
    n, c, h, w = x.shape
    split, perm, joined = g.pick(
        ((n, 2, c // 2, h, w), (0, 2, 1, 3, 4), x.shape),
        ((n, c // 4, 2, 2, h, w), (0, 1, 4, 2, 5, 3), (n, c // 4, 2 * h, 2 * w)),
        ((n, c, h // 2, 2, w // 2, 2), (0, 3, 5, 1, 2, 4), (n, 4 * c, h // 2, w // 2)),
    )
    need(math.prod(split) == x.value.size)
    return reshaped(g, permuted(g, reshaped(g, x, split), perm), joined)


def upsample(g, x):
    need(x.rank > 2 and x.value.size)
    value = x.value
    for axis in range(2, x.rank):
        value = value.repeat(2, axis)
    scales = g.constant([1.0, 1.0] + [2.0] * (x.rank - 2))
    result = g.node(
        "Resize",
        [x, scales],
        value,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )
    g.nodes[-1].input.insert(1, "")
    return result


def _subgraph(g, build, inputs=()):
    outer, g.nodes = g.nodes, []
    try:
        outputs = build()
        declared = ([info(x.name, x.value) for x in xs] for xs in (inputs, outputs))
        return helper.make_graph(g.nodes, "inner", *declared), outputs[-1].value
    finally:
        g.nodes = outer


def branch(g, x):
    taken = g.chance(0.5)
    (then, a), (otherwise, b) = (_subgraph(g, lambda: [g.pick(unary, binary)(g, x)]) for _ in "ab")
    need(a.ndim == b.ndim)
    return g.node(
        "If",
        [g.feed(taken)],
        a if taken else b,
        exact=False,
        then_branch=then,
        else_branch=otherwise,
    )


def loop(g, x):
    """Adds `tanh(x)`, which is the same in every iteration, zero or more times."""
    trips = g.below(4)
    count, going, total = g.tensor(0), g.tensor(True), g.tensor(x.value)

    def body():
        proceed = g.node("Identity", [going], True)
        return [proceed, apply(g, "Add", total, apply(g, "Tanh", x))]

    graph, _ = _subgraph(g, body, [count, going, total])
    value = x.value + sum([np.tanh(x.value)] * trips)
    return g.node(
        "Loop", [g.feed(trips), g.constant(True), x], value, body=graph, terms=value, exact=False
    )


IMAGE_STEPS = (conv, conv, conv, pool, batch_norm, group_norm, shuffle, upsample)
SEQUENCE_STEPS = (linear, linear, matmul, attention, attention, norm, gelu, branch, loop)
SEQUENCE_STEPS += (softmax, masked_softmax)

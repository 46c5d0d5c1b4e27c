"""Small models whose layers differ in how much their errors matter."""

import numpy as np

from tests.frontend.model_runs import normal, parse

WIDTH = 128
CPU = "x86-64-v3"  # The cheapest form depends on the instructions.


def weights(seed, columns=WIDTH):
    return normal(WIDTH, columns, seed=seed) / np.float32(np.sqrt(WIDTH))


def rows(count=64, seed=100):
    return {"x": normal(count, WIDTH, seed=seed)}


def model(body, outputs="float[n, 128] y", inputs="", **constants):
    """The body may use the matrices w0 to w3."""
    used = {f"w{k}": weights(k) for k in range(4) if f"w{k}" in body}
    return parse(f"g (float[n, 128] x{inputs}) => ({outputs}) {{ {body} }}", **used | constants)


def layers():
    return model("a = MatMul(x, w0) b = MatMul(x, w1) r = Relu(b) c = MatMul(r, w2) y = Add(a, c)")


def loud_and_quiet():
    """The layer that makes `quiet` adds a hundredth of the output."""
    body = "loud = MatMul(x, w0) t = Tanh(x) quiet = MatMul(t, small) y = Add(loud, quiet)"
    return model(body, small=weights(1) / 100)


def error(actual, expected):
    return np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(expected)


def forms_by_node(session):
    """Of the products, by the tensors that they make."""
    steps = session.manifest.steps
    pairs = ((pair, step) for step in steps for pair in zip(step.nodes, step.op_types))
    return {name: step.form for (name, kind), step in pairs if kind in ("MatMul", "Conv", "Gather")}

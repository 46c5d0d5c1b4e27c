"""A scatter takes over its operand's memory where nothing needs that later, and nowhere else."""

import random

import numpy as np
import pytest

from onnxkiln.frontend import import_model
from onnxkiln.options import CompileOptions
from onnxkiln_passes.ir.irregular import scatter
from onnxkiln_passes.manager import run_passes
from onnxkiln_passes.planning.memory import plan_memory
from tests.frontend.model_runs import assert_close, compiled, normal, parse, reference

FEEDS = {"x": normal(6, 4), "i": np.array([[4], [1]]), "u": normal(2, 4), "c": np.array(True)}
CONSTANTS = {"w": normal(6, 4, seed=1), "trips": 3, "flat": [-1], "like": [6, 4]}


def model_of(nodes, outputs="y"):
    declared = ", ".join(f"float[?, ?] {name}" for name in outputs.split())
    heading = f"g (float[6, 4] x, int64[2, 1] i, float[2, 4] u, bool c) => ({declared})"
    return parse(f"{heading} {{ {nodes} }}", **CONSTANTS)


def loop(initial, body, result="y", name="s"):
    """`body` makes `{name}2` from `{name}`."""
    return f"""{result} = Loop(trips, "", {initial}) <body = step
        (int64 {name}t, bool {name}go, float[6, 4] {name}) => (bool {name}on, float[6, 4] {name}2)
        {{ {name}on = Identity({name}go) {body} }}>"""


def branch(result, then, otherwise):
    """They make `{result}1` and `{result}0`."""
    return f"""{result} = If(c) <then_branch = yes () => (float[6, 4] {result}1) {{ {then} }},
        else_branch = no () => (float[6, 4] {result}0) {{ {otherwise} }}>"""


def add_to(x, updates="u"):
    return f'ScatterND<reduction = "add">({x}, i, {updates})'


def ties_in(model, level):
    """For each scatter in order, whether it is tied."""
    function = import_model(model, CompileOptions()).function
    run_passes(function, level=level)
    plan = plan_memory(function)
    nodes = (node for block in function.body.blocks() for node in block.nodes)
    return [node.result in plan.ties for node in nodes if node.op is scatter]


def assert_right(model, **options):
    """Twice on each branch, so that a changed constant shows too."""
    run, expected = compiled(model, **options), reference(model)
    for taken in (True, False, True):
        feeds = FEEDS | {"c": np.array(taken)}
        given = {name: array.copy() for name, array in feeds.items()}
        assert_close(run(given), expected(feeds))
        assert_close(list(given.values()), list(feeds.values()), 0, 0)


# The nodes, the outputs, and which scatters are tied.
CASES = {
    "the caller's input": (f"y = {add_to('x')}", "y", [False]),
    "a constant": (f"a = {add_to('w')} y = Neg(a)", "y", [False]),
    "a value that dies": (f"a = Exp(x) b = {add_to('a')} y = Neg(b)", "y", [True]),
    "an output, from a value that dies": (f"a = Exp(x) y = {add_to('a')}", "y", [True]),
    "a chain": (f"a = {add_to('x')} b = {add_to('a')} y = {add_to('b')}", "y", [False, True, True]),
    "an output": (f"z = Exp(x) y = {add_to('z')}", "y z", [False]),
    "a value that is read later": (f"a = Exp(x) b = {add_to('a')} y = Sub(b, a)", "y", [False]),
    "a reader that can go first": (f"a = Exp(x) y = {add_to('a')} z = Softmax(a)", "y z", [True]),
    "two of one value": (
        f"a = Exp(x) y = {add_to('a')} z = ScatterND(a, i, u)",
        "y z",
        [False, True],
    ),
    "a view that is read later": (
        f"a = Exp(x) v = Reshape(a, flat) b = {add_to('a')} r = Reshape(b, flat) d = Sub(r, v)"
        " y = Reshape(d, like)",
        "y",
        [False],
    ),
    "its own updates": (
        "a = Exp(x) k = Constant<value = int64[6, 1] {1, 2, 3, 4, 5, 0}>() y = ScatterND(a, k, a)",
        "y",
        [False],
    ),
    "a loop": (loop("x", f"s2 = {add_to('s')}"), "y", [True]),
    "a loop from a constant": (loop("w", f"s2 = {add_to('s')}"), "y", [True]),
    "a loop's invariant": (
        "a = Exp(x) " + loop("x", f"p = GatherND(s, i) q = {add_to('a', 'p')} s2 = Tanh(q)"),
        "y",
        [False],
    ),
    "a loop that compares the old and the new": (
        loop(
            "x",
            f"old = GatherND(s, i) q = {add_to('s')} new = GatherND(q, i) p = Mul(old, new)"
            f" s2 = {add_to('q', 'p')}",
        ),
        "y",
        [True, True],
    ),
    "a branch in a loop": (
        loop("x", branch("s2", f"s21 = {add_to('s')}", "s20 = Identity(s)")),
        "y",
        [True],
    ),
    "a branch, before a reader": (
        "a = Exp(x) " + branch("b", f"b1 = {add_to('a')}", "b0 = Neg(a)") + " y = Sub(b, a)",
        "y",
        [False],
    ),
    "a branch that gives an output": (
        "a = Exp(x) " + branch("y", f"p = {add_to('a')} y1 = {add_to('p')}", "y0 = Identity(a)"),
        "y",
        [False, True],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_only_a_value_that_dies_is_taken_over(name):
    nodes, outputs, tied = CASES[name]
    model = model_of(nodes, outputs)
    assert [ties_in(model, level) for level in range(4)] == [tied] * 4
    assert_right(model)


def random_program(seed):
    """Scatters among readers, views, branches and loops, which share their values freely."""
    rng, names = random.Random(seed), (f"v{k}_" for k in range(1000))

    def block(visible, length, depth):
        visible, lines = list(visible), []
        for name in (next(names) for _ in range(length)):
            a, b = rng.choice(visible[-2:]), rng.choice(visible)
            match rng.choice("sssgvarbl"[: 9 if depth < 2 else 7]):
                case "s":
                    lines.append(f"{name} = {add_to(a)}")
                case "g":
                    lines.append(f"{name}g = GatherND({b}, i) {name} = ScatterND({a}, i, {name}g)")
                case "v":
                    lines.append(f"{name}f = Reshape({b}, flat) {name} = Reshape({name}f, like)")
                case "a":
                    lines.append(f"{name} = Sub({a}, {b})")
                case "r":
                    lines.append(f"{name} = Softmax({b})")
                case "b":
                    sides = (giving(f"{name}{k}", visible, depth + 1) for k in (1, 0))
                    lines.append(branch(name, *sides))
                case "l":
                    body = giving(f"{name}s2", [*visible, f"{name}s"], depth + 1)
                    lines.append(loop(a, body, name, f"{name}s"))
            visible.append(name)
        return " ".join(lines), visible

    def giving(result, visible, depth):
        lines, visible = block(visible, rng.randrange(4), depth)
        return f"{lines} {result} = Identity({visible[-1]})"

    lines, visible = block(["w", "x"], 7, 0)
    return model_of(
        f"{lines} y = Identity({visible[-1]}) z = Identity({rng.choice(visible)})", "y z"
    )


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.long] * (seed >= 4)) for seed in range(48)]
)
def test_random_updates_match_onnx_runtime(seed):
    options = {"opt_level": seed % 4, "parallel": seed % 3 == 1, "mem_pattern": seed % 5 != 2}
    assert_right(random_program(seed), **options)


@pytest.mark.parametrize("kind", ["float", "float16", "int8"])
def test_a_cache_is_updated_in_place_round_a_loop(kind):
    model = parse(
        f"""g ({kind}[b, 2, n, 4] cache, {kind}[b, 2, 1, 4] row, int64[b] start, int64 trips)
            => ({kind}[b, 2, n, 4] y) {{
            y = Loop(trips, "", cache) <body = step (int64 t, bool go, {kind}[b, 2, n, 4] s)
                => (bool on, {kind}[b, 2, n, 4] s2) {{
                on = Identity(go)
                at = Add(start, t)
                s2 = TensorScatter(s, row, at)
            }}>
        }}""",
        opset=24,
    )
    function = import_model(model, CompileOptions()).function
    run_passes(function, level=3)
    plan = plan_memory(function)
    loops = [
        node for block in function.body.blocks() for node in block.nodes if "trips" in node.attrs
    ]
    bodies = [node.regions[0] for node in loops]
    assert bodies and all(plan.ties[body.results[0]] is body.params[0] for body in bodies)

    dtype = {"float": "float32"}.get(kind, kind)
    cache, row = (9 * normal(2, 2, 7, 4)).astype(dtype), (9 * normal(2, 2, 1, 4)).astype(dtype)
    expected = cache.copy()
    expected[0, :, 1:4], expected[1, :, 4:7] = row
    feeds = {"cache": cache, "row": row, "start": np.array([1, 4]), "trips": np.array(3)}
    assert_close(compiled(model)(feeds), [expected], 0, 0)
    assert not np.array_equal(cache, expected)

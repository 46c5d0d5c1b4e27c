"""Plants bugs in the compiler, and expects `verify` to find them."""

import json
import sys

import numpy as np
import onnx
import pytest
from command_line import DIGITS, IMAGES, attempt, document, refuse, succeed

from onnxkiln import driver
from onnxkiln.codegen.backends import cpu
from onnxkiln.options import CompileOptions
from onnxkiln.tools.verify import parts, reference
from onnxkiln_passes import manager
from onnxkiln_passes.ir import ops
from onnxkiln_passes.ir.graph import Node
from onnxkiln_passes.rewrite import rewrite, rule

MODEL = """
<ir_version: 9, opset_import: ["" : 19]>
planted (float[n, 4] x, float[n, 4] z) => (float[n, 4] right, float[n, 4] y)
    <float[4] w = {1, 2, 3, 4}> {
    a = Mul(x, w)
    b = Add(a, z)
    right = Abs(a)
    wave = Sin(b)
    bent = Tanh(wave)
    c = Mul(bent, z)
    d = Add(c, right)
    y = Relu(d)
}
"""


@rule("tanh")
def forget_the_sine(x):
    """Wrong, and only where nothing else reads the sine: exposing every tensor would hide it."""
    match x.producer:
        case Node(_, [angle], {"fn": "sin"}) if len(x.users) == 1:
            return ops.tanh(angle)
    return None


def spoil(function):
    rewrite(function, [forget_the_sine])


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    proto = onnx.parser.parse_model(MODEL)
    for node in proto.graph.node:
        node.name = f"/{node.output[0]}"
    weight = proto.graph.initializer[0]
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight), "w"))
    onnx.save(proto, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    return "m.onnx"


def plant_in_pass(monkeypatch, name):
    def spoiled(step):
        return step._replace(run=lambda function: (spoil(function), step.run(function)))

    passes = [spoiled(step) if step.name == name else step for step in manager.PASSES]
    monkeypatch.setattr(manager, "PASSES", passes)


def divergence(*arguments):
    finished = attempt("verify", *arguments, "--json")
    assert (finished.status, finished.err) == (1, "")
    return json.loads(finished.out)["divergence"]


def test_a_right_model_agrees_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "Agrees with onnxruntime" in succeed("verify", DIGITS, "--inputs", IMAGES)
    assert not list(tmp_path.iterdir())


def test_a_bug_in_a_pass_is_traced_and_reproduced(model, monkeypatch):
    with monkeypatch.context() as planted:
        plant_in_pass(planted, "fold_scales")
        found = divergence(model, "--dim", "n=3")
        assert (found["node"], found["op_type"], found["stage"]) == ("/bent", "Tanh", "fold_scales")
        assert [node.op_type for node in onnx.load(found["model"]).graph.node] == ["Sin", "Tanh"]
        onnx.checker.check_model(found["model"])
        again = divergence(found["model"], "--inputs", found["inputs"])
        assert again["error"] == found["error"] > 0.01
        assert "already holds" in refuse("verify", model, "--repro", "m-repro")
    assert succeed("verify", found["model"], "--inputs", found["inputs"], "--quiet") == ""


@pytest.mark.long
def test_a_bug_in_the_front_end_is_blamed_on_it(model, monkeypatch):
    import_model = driver.import_model

    def spoiled(*arguments):
        imported = import_model(*arguments)
        spoil(imported.function)
        return imported

    monkeypatch.setattr(driver, "import_model", spoiled)
    assert divergence(model)["stage"] == "frontend"


@pytest.mark.long
def test_a_bug_after_the_passes_is_blamed_on_code_generation(model, monkeypatch):
    plan_memory = cpu.plan_memory
    spoiled = lambda function, **options: (spoil(function), plan_memory(function, **options))[1]
    monkeypatch.setattr(cpu, "plan_memory", spoiled)
    assert divergence(model)["stage"] == "code generation"


IF = """y = If(flag) <
    then_branch = yes () => (float[4] t) { t = Abs(a) },
    else_branch = no () => (float[4] e) <float[4] w = {1, 2, 3, 4}> {
        scaled = Mul(a, w)  wave = Sin(scaled)  bent = Tanh(wave)  e = Add(bent, x)
    }>"""
# The carried value grows, and the faulty branch runs only from the third turn on.
LOOP = """grown = Loop(five, "", a) <
    body = step (int64 i, bool go, float[?] s) => (bool on, float[?] next) <int64 one = {1}> {
        on = Identity(go)  late = Greater(i, one)
        more = If(late) <
            then_branch = yes () => (float[4] t) { wave = Sin(a) bent = Tanh(wave) t = Neg(bent) },
            else_branch = no () => (float[4] e) { e = Abs(a) }>
        next = Concat<axis = 0>(s, more)
    }>
    y = Relu(x)  z = Neg(grown)"""
SCAN = """total, y = Scan(zero, a) <num_scan_inputs = 1, scan_input_directions = [1],
    body = step (float s, float item) => (float next, float out) {
        wave = Sin(s)  bent = Tanh(wave)  next = Add(s, item)  out = Neg(bent)
    }>"""


@pytest.mark.parametrize(
    ("body", "output", "places"),
    [
        (IF, "y", ["else_branch of node 'y' (If)"]),
        pytest.param(
            LOOP,
            "z",
            ["turn 2 of node 'grown' (Loop)", "then_branch of node 'more' (If)"],
            marks=pytest.mark.long,
        ),
        pytest.param(SCAN, "y", ["turn 1 of node 'total' (Scan)"], marks=pytest.mark.long),
    ],
    ids=["If", "Loop", "Scan"],
)
def test_a_bug_inside_a_subgraph_is_traced_to_its_node(body, output, places, tmp_path, monkeypatch):
    text = f"""<ir_version: 9, opset_import: ["" : 19]>
        g (float[4] x, bool flag) => (float[?] {output}) <int64 five = {{5}}, float zero = {{0}}> {{
            a = Exp(x)  {body}
        }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    plant_in_pass(monkeypatch, "fold_scales")
    found = divergence(tmp_path / "m.onnx", "--repro", tmp_path / "small")
    assert (found["node"], found["inside"], found["stage"]) == ("bent", places, "fold_scales")
    assert [node.op_type for node in onnx.load(found["model"]).graph.node] == ["Sin", "Tanh"]


def test_a_large_part_keeps_its_weights_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "MOST_INLINE_BYTES", 0)
    whole = parts.Whole.read(DIGITS, CompileOptions())
    feeds, part = dict(np.load(IMAGES)), tmp_path / "part.onnx"
    for _ in range(2):
        whole.save_part(part, ["probabilities"], feeds)
    assert part.stat().st_size < part.with_suffix(".data").stat().st_size < DIGITS.stat().st_size
    np.testing.assert_equal(*(reference.Reference(path).run(feeds) for path in (part, DIGITS)))


def test_kept_tensors_are_compared_too(model):
    assert list(document("verify", model, "--keep", "wave")["errors"]) == ["right", "y", "wave"]


@pytest.mark.long
def test_without_onnxruntime_the_reference_is_onnx(model, monkeypatch):
    monkeypatch.setattr(reference, "find_spec", lambda name: None)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert document("verify", model)["reference"] == "onnx.reference"
    plant_in_pass(monkeypatch, "canonicalize")
    assert divergence(model)["stage"] == "canonicalize"


@pytest.mark.long
def test_a_bug_deep_in_a_long_chain_is_found_by_bisection(tmp_path, monkeypatch):
    kinds = ["Cos", "Exp"] * 20 + ["Sin", "Tanh"] + ["Exp", "Log"] * 10
    body = " ".join(f"t{i + 1} = {kind}(t{i})" for i, kind in enumerate(kinds))
    text = (
        f'<ir_version: 9, opset_import: ["" : 19]> g (float[8] t0) => (float[8] t62) {{ {body} }}'
    )
    onnx.save(onnx.parser.parse_model(text), tmp_path / "chain.onnx")
    plant_in_pass(monkeypatch, "fold_scales")
    found = divergence(tmp_path / "chain.onnx", "--repro", tmp_path / "small")
    assert (found["tensor"], found["nodes"]) == ("t42", 2)
    assert list(np.load(found["inputs"])) == ["t40"]

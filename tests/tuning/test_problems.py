"""Records name a problem, so they follow it into whatever kernel fusion makes of it."""

import random
from functools import partial

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper
from tuning import layers

import onnxkiln
from onnxkiln.codegen.emit.typical_sizes import guess
from onnxkiln.codegen.kernel import Kernel
from onnxkiln.driver import Generator, compiling
from onnxkiln.options import CompileOptions
from onnxkiln.records.file import Choice, Hardware, append_records, read_records
from onnxkiln.records.matching import kernel_nodes
from onnxkiln.records.problem import problem_of
from onnxkiln.tuning.space import Space
from onnxkiln_runtime.system import cpu

# Files hold these names, so a change here orphans records.
NAMES = {
    "matmul": "matmul(f32[?, 40], constant f32[40, 56]) -> f32",
    "conv": "conv(f32[?, 8, 8, 32], constant f32[3, 3, 32, 32], "
    "dilations=[1, 1], groups=1, pads=[[1, 1], [1, 1]], strides=[1, 1]) -> f32",
}
SURROUNDINGS = [
    {"epilogue": layers.RELU},
    {"epilogue": layers.RESIDUAL},
    {"epilogue": "y = Identity(b)", "producer": "a = Sigmoid(x)"},
]


def lowered(model, **options):
    generator = Generator(CompileOptions(**options))
    with compiling():
        imported, _ = generator.lower(model)
    return generator, list(kernel_nodes(imported.function.body))


def problems(model, **options):
    return [problem_of(Kernel(node)) for node in lowered(model, **options)[1]]


def parsed(graph, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> g {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    return model


def random_choices(layer, count):
    """At sizes from one image or row upwards, with knobs from the kernel that ends in a Relu."""
    generator, (node, *_) = lowered(layers.make_model(layer))
    space, rng = (
        Space(generator.backend.plan(node, {}), partial(generator.backend.plan, node)),
        random.Random(0),
    )
    hardware = Hardware("cpu", generator.backend.architecture, cpu.model_name(), 2)
    unit = layers.problem_size(layer, 1)
    return [
        Choice(NAMES[layer], hardware, unit * 4**k, space.anywhere(rng).knobs) for k in range(count)
    ]


def assert_all_applied(counts):
    assert counts.tuned == counts.matched > 0 == counts.stale == counts.unused


@pytest.mark.parametrize("layer", NAMES)
def test_a_problem_ignores_what_is_fused_around_it(layer):
    levels = range(4) if layer == "matmul" else range(1, 4)  # Level 0 does not fold filters.
    found = [
        [p for p in problems(layers.make_model(layer, **around), opt_level=n) if layer in p.name]
        for around in SURROUNDINGS
        for n in levels
    ]
    assert {problem.name for each in found for problem in each} == {NAMES[layer]}
    assert {guess(first.size) for first, *_ in found} == {guess(found[0][0].size)}


@pytest.mark.parametrize(
    ("graph", "weights", "name"),
    [
        ("(float[b, s, 40] x) => (y) { y = MatMul(x, w) }", np.float32, NAMES["matmul"]),
        (
            "(float[n, 40] x, float[40, 56] v) => (y) { y = MatMul(x, v) }",
            np.float32,
            "matmul(f32[?, 40], f32[40, 56]) -> f32",
        ),
        (
            "(double[3, 40] x) => (y) { y = MatMul(x, w) }",
            np.float64,
            "matmul(f64[3, 40], constant f64[40, 56]) -> f64",
        ),
        (
            "(float[n, 9] x) => (y) { e = Neg(x) y = Softmax(e) }",
            np.float32,
            "softmax(f32[?, 9], axis=1) -> f32",
        ),
        (
            "(float[n, 9] x) => (y) <int64 axis = {1}> { y = CumSum(x, axis) }",
            np.float32,
            "cumulate(f32[?, 9], axis=1, combine=add) -> f32",
        ),
        (
            "(float[n, 9] x) => (y) { e = Exp(x) y = Add(e, x) }",
            np.float32,
            "elementwise -> f32[?, 9]",
        ),
    ],
)
def test_names(graph, weights, name):
    w = np.random.default_rng(0).standard_normal((40, 56)).astype(weights)
    assert [problem.name for problem in problems(parsed(graph, w=w))] == [name]


def test_each_precision_is_a_problem_of_its_own():
    values = np.random.default_rng(0).uniform(0, 100, (400, 560))
    graphs = [
        ("(float[n, 400] x) => (y) { y = MatMul(x, w) }", np.float32),
        ("(float16[n, 400] x) => (y) { y = MatMul(x, w) }", np.float16),
        ("(uint8[n, 400] x) => (y) { y = MatMulInteger(x, w) }", np.int8),
        (
            "(float[n, 400] x) => (y) <float s = {0.5}> "
            "{ v = DequantizeLinear(w, s) y = MatMul(x, v) }",
            np.int8,
        ),
    ]
    found = [problems(parsed(graph, w=values.astype(dtype))) for graph, dtype in graphs]
    assert len({p.name for each in found for p in each if "matmul" in p.name}) == len(graphs)


@pytest.mark.parametrize(
    ("layer", "around", "level"),
    [("matmul", 1, 3), ("matmul", 2, 2), ("matmul", 0, 0), ("conv", 1, 1)],
)
def test_a_choice_applies_after_fusion_changes(tmp_path, layer, around, level):
    append_records(records := tmp_path / "r", random_choices(layer, 2))
    model = layers.make_model(layer, **SURROUNDINGS[around])
    made = onnxkiln.compile(model, tmp_path / "m.kiln", records=records, opt_level=level)
    assert_all_applied(made.records)
    # The sizes are those of 1 and 4 rows, whatever else the kernel reads.
    one, two, three = (layers.product_step(made.path, layer, count) for count in (1, 2, 3))
    assert one == two != three
    layers.assert_right(made.path, model, layer, 1, 5)


@pytest.mark.long
@pytest.mark.parametrize("layer", NAMES)
@pytest.mark.parametrize("around", SURROUNDINGS, ids=str)
def test_any_choice_is_right_on_any_kernel_of_its_problem(tmp_path, layer, around):
    append_records(records := tmp_path / "r", random_choices(layer, 4))
    model = layers.make_model(layer, **around)
    made = onnxkiln.compile(model, tmp_path / "m.kiln", records=records)
    assert_all_applied(made.records)
    layers.assert_right(made.path, model, layer, 1, 4, 16, 64)


def test_a_switch_that_only_a_fused_producer_brings_is_ignored(tmp_path):
    generator, (node, *_) = lowered(layers.make_model("matmul", **SURROUNDINGS[2]))
    assert "gather_rows" in generator.backend.plan(node, {}).knobs
    generator, (node, *_) = lowered(model := layers.make_model("matmul"))
    assert "gather_rows" not in generator.backend.plan(node, {}).knobs
    (choice,) = random_choices("matmul", 1)
    choice.knobs["gather_rows"] = False
    append_records(records := tmp_path / "r", [choice])
    assert_all_applied(onnxkiln.compile(model, tmp_path / "m.kiln", records=records).records)


@pytest.mark.long
def test_kernels_with_one_problem_of_fixed_size_are_tuned_together(tmp_path):
    rng = np.random.default_rng(0)
    model = parsed(
        """(float[50, 96] x) => (y) {
            [first] a = MatMul(x, v) b = Relu(a) [second] c = MatMul(b, w) y = Add(c, x)
        }""",
        **{name: rng.standard_normal((96, 96), np.float32) for name in "vw"},
    )
    inputs = {"x": np.ones((50, 96), np.float32)}
    result = onnxkiln.tune(model, records := tmp_path / "r", inputs=inputs, trials=2, threads=1)
    assert [sorted(kernel.nodes) for kernel in result.kernels] == [["first", "second"]]
    assert [choice.size for choice in read_records(records).choices] == [50 * 2 * 96]
    assert onnxkiln.compile(model, tmp_path / "m.kiln", records=records).records.matched == 2

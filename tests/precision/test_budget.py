"""Compiles to an error budget, with ONNX Runtime's float32 as the reference."""

import numpy as np
import pytest
from budget_models import (
    CPU,
    WIDTH,
    error,
    forms_by_node,
    layers,
    loud_and_quiet,
    model,
    rows,
    weights,
)

import onnxkiln
from onnxkiln_runtime.format.artifact import Artifact
from tests.frontend.model_runs import normal, parse, reference


@pytest.mark.parametrize("budget", [1e-3, 5e-2])
def test_the_reported_error_is_the_artifacts_and_other_inputs_stay_near_it(build, budget):
    samples = [rows(64), rows(48, seed=1)]
    session, report = build(layers(), inputs=samples, max_error=budget)

    def error_on(feeds):
        return error(session.run(None, feeds)[0], reference(layers())(feeds)[0])

    assert report.error == pytest.approx(max(map(error_on, samples)), rel=0.02)
    assert budget / 100 < report.error <= budget
    assert report.samples == 2 and "float32" not in report.work
    assert all(error_on(rows(count, seed=count)) <= 2 * budget for count in (1, 7, 200))
    assert session.manifest.precision["error"] == report.error


def test_a_budget_that_no_form_fits_changes_nothing(build):
    session, report = build(layers(), inputs=rows(), max_error=1e-7)
    plain, _ = build(layers())
    assert (report.error, report.work) == (0, {"float32": 1})
    assert np.array_equal(session.run(None, rows())[0], plain.run(None, rows())[0])


def test_the_layer_that_matters_least_gets_the_cheapest_form(build):
    session, report = build(loud_and_quiet(), inputs=rows(), max_error=4e-3)
    assert forms_by_node(session) == {"loud": "int16", "quiet": "int8"}
    assert report.work == {"int16": 0.5, "int8": 0.5}


def test_the_same_inputs_give_the_same_bytes(tmp_path):
    np.savez(tmp_path / "sample.npz", **rows())
    for name, inputs in (("a", rows()), ("b", [tmp_path / "sample.npz"])):
        onnxkiln.compile(loud_and_quiet(), tmp_path / name, inputs=inputs, max_error=4e-3, cpu=CPU)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.long
def test_labels_stay_equal(build):
    body = """near = MatMul(x, twins) label = ArgMax<axis = 1>(near)
              t = Tanh(x) y = MatMul(t, w1)"""
    # Only rounding errors would tell these columns apart differently.
    twins = weights(0)[:, :1] + weights(2) * np.float32(1e-4)
    close = model(body, "float[n, 128] y, int64[n, 1] label", twins=twins)
    session, _ = build(close, inputs=rows(), max_error=1e-3)
    assert forms_by_node(session) == {"near": "", "y": "int16"}
    plain, _ = build(close)
    assert np.array_equal(session.run(None, rows())[1], plain.run(None, rows())[1])


@pytest.mark.long
def test_outlier_channels_move_into_the_weights(build):
    loudness = np.where(np.arange(WIDTH) % 64 == 0, 300, 1).astype("f4")
    dense = model("y = MatMul(x, w)", w=weights(0) / loudness[:, None])
    sample, fresh = ({"x": rows(seed=seed)["x"] * loudness} for seed in (1, 2))

    def errors(**options):
        session, _ = build(dense, **options)
        assert forms_by_node(session) == {"y": "int16"}
        unlike = rows()
        return [error(session.run(None, x)[0], reference(dense)(x)[0]) for x in (fresh, unlike)]

    moved, on_other_inputs = errors(inputs=sample, max_error=1.5e-3)
    assert moved < errors(precision="int16")[0] / 3 and on_other_inputs < 1e-3


def test_a_table_is_halved_for_the_size_of_the_file(build):
    graph = """g (int64[n] ids) => (float[n, 128] y) {
        e = Gather(table, ids) s = Softmax(e) y = MatMul(s, w) }"""
    embedder = parse(graph, table=normal(2000, WIDTH), w=weights(0))
    session, _ = build(embedder, inputs={"ids": np.arange(64)}, max_error=1e-3)
    assert session.manifest.weights_size < 0.55 * embedder.ByteSize()
    fresh = {"ids": np.arange(1900, 2000)}
    assert error(session.run(None, fresh)[0], reference(embedder)(fresh)[0]) < 1e-3


@pytest.mark.long
def test_both_versions_of_a_model_share_its_weights_in_one_form(build):
    body = "s = Add(x, z) a = MatMul(s, w0) r = Relu(a) y = MatMul(r, w1)"
    twice = model(body, inputs=", float[m, 128] z")
    session, report = build(twice, inputs=rows() | {"z": normal(64, WIDTH)}, max_error=1e-3)
    assert report.kernels == {"int16": 4}
    assert session.manifest.weights_size < 0.6 * twice.ByteSize()
    other = rows() | {"z": normal(1, WIDTH)}
    assert 0 < error(session.run(None, other)[0], reference(twice)(other)[0]) < 1e-3


@pytest.mark.long
def test_a_branch_that_no_sample_takes_stays_float32(build):
    body = """y = If(flag) <then_branch = a () => (taken) { taken = MatMul(x, w0) },
                            else_branch = b () => (other) { other = MatMul(x, w1) }>"""
    branches = model(body, inputs=", bool flag")
    session, _ = build(branches, inputs=rows() | {"flag": np.array(True)}, max_error=1e-3)
    assert forms_by_node(session) == {"taken": "int16", "other": ""}


def looping(step, go_on="Identity(on)", **constants):
    body = f"""y = Loop(trips, yes, x) <body = step (int64 i, bool on, float[n, 128] h)
                   => (bool more, float[n, 128] next) {{ {step} more = {go_on} }}>"""
    return model(body, inputs=", int64 trips", yes=np.array(True), **constants)


@pytest.mark.long
def test_a_loop_counts_for_all_its_turns(build):
    recurrent = looping("p = MatMul(h, w0) next = Tanh(p)")
    sample = rows() | {"trips": np.array(20)}
    session, report = build(recurrent, inputs=sample, max_error=1e-3)
    assert forms_by_node(session) == {"p": "int16"}
    measured = error(session.run(None, sample)[0], reference(recurrent)(sample)[0])
    assert measured == pytest.approx(report.error, rel=0.05)


@pytest.mark.long
def test_a_loop_that_a_cheaper_form_would_never_end_stays_float32(build):
    step = """p = MatMul(h, same) gap = Sub(p, h) size = ReduceL1<keepdims = 0>(gap)
              next = Identity(h)"""
    settling = looping(
        step, "Greater(size, zero)", same=np.eye(WIDTH, dtype="f4"), zero=np.float32(0)
    )
    session, report = build(settling, inputs=rows() | {"trips": np.array(2**60)}, max_error=1e-3)
    assert forms_by_node(session)["p"] in ("", "float16-weights") and report.error == 0


@pytest.mark.long
def test_random_operators_draw_the_same_numbers_in_every_trial(tmp_path):
    noisy = model("noise = RandomNormalLike(x) s = Add(x, noise) y = MatMul(s, w0)")
    made = [
        onnxkiln.compile(noisy, tmp_path / n, inputs=rows(), max_error=1e-3, cpu=CPU) for n in "ab"
    ]
    assert made[0].precision.work == {"int16": 1} and made[0].precision.error < 1e-3
    assert Artifact(made[0].path).content == Artifact(made[1].path).content
    first, second = (onnxkiln.InferenceSession(each.path).run(None, rows())[0] for each in made)
    assert error(first, second) > 0.1


@pytest.mark.long
def test_a_model_that_amplifies_any_error_keeps_float32_before_that(build):
    body = """a = MatMul(x, w0) fast = Mul(a, big) s = Sin(fast) y = MatMul(s, w1)"""
    session, report = build(model(body, big=np.float32(1e4)), inputs=rows(), max_error=1e-3)
    assert forms_by_node(session) == {"a": "", "y": "int16"} and report.error < 1e-3


@pytest.mark.long
@pytest.mark.parametrize("fill", [0, np.nan])
def test_a_sample_that_shows_no_error_does_not_admit_coarse_forms(build, fill):
    session, _ = build(layers(), inputs={"x": np.full((64, WIDTH), fill, "f4")}, max_error=4e-3)
    assert error(session.run(None, rows())[0], reference(layers())(rows())[0]) < 8e-3


@pytest.mark.long
def test_each_tensor_of_a_sequence_is_held_to_the_budget(build):
    body = """loud = MatMul(x, w0) t = Tanh(x) quiet = MatMul(t, small)
              y = SequenceConstruct(loud, quiet)"""
    pair = model(body, "seq(float[n, 128]) y", small=weights(1) / 100)
    session, _ = build(pair, inputs=rows(), max_error=4e-3)
    errors = map(error, session.run(None, rows())[0], reference(pair)(rows())[0])
    assert all(0 < each < 4e-3 for each in errors)


@pytest.mark.long
@pytest.mark.parametrize("level", [1, 3])
def test_convolutions_take_part(build, level):
    graph = """g (float[n, 128, 20, 20] x) => (float[n, 128, 9, 9] y) {
        a = Conv<strides = [2, 2]>(x, w) r = Relu(a) y = Conv(r, v) }"""
    net = parse(graph, w=normal(256, 128, 3, 3), v=normal(128, 256, 1, 1))
    loudness = np.where(np.arange(128) == 5, 50, 1).astype("f4")[:, None, None]
    sample, fresh = ({"x": normal(2, 128, 20, 20, seed=seed) * loudness} for seed in (0, 1))
    session, report = build(net, inputs=sample, max_error=1e-3, opt_level=level)
    assert report.work.get("float32", 0) < 1
    assert error(session.run(None, fresh)[0], reference(net)(fresh)[0]) < 1e-3

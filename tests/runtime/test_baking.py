"""$ONNXKILN_OPTIONS, and a thin runtime that opens ONNX files from the compiler's cache."""

import platform
import shutil

import numpy as np
import pytest
import stand_in
from small_models import WEIGHTS, check_dense, dense_input, parse, save_external

import onnxkiln
import onnxkiln_runtime as thin
from onnxkiln_runtime.errors import InvalidArgument, InvalidArtifact
from onnxkiln_runtime.system import cpu

X = dense_input()
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 levels")


@pytest.fixture
def bake(cache, monkeypatch):
    def bake(model, flags="", options=None, **keywords):
        with monkeypatch.context() as patch:
            patch.setenv("ONNXKILN_OPTIONS", flags)
            return onnxkiln.InferenceSession(model, options, **keywords)

    return bake


def level(session):
    return session.manifest.options["opt_level"]


def test_the_variable_lies_between_session_options_and_compile_options(bake, dense_path):
    options = stand_in.options(graph_optimization_level=0)
    assert level(bake(dense_path, "-O 1", options)) == 1
    assert level(bake(dense_path, "-O 1", options, compile_options={"opt_level": 0})) == 0
    assert bake(dense_path, "--dim batch=2 --dim 'of another=3'").get_inputs()[0].shape == [2, 4]


@pytest.mark.long
def test_an_entry_serves_only_the_precision_padding_and_samples_that_made_it(
    bake, dense_path, compiles, tmp_path
):
    np.savez(sample := tmp_path / "sample.npz", x=X)
    budget = f"--max-error 0.01 --inputs {sample}"
    for flags in 2 * ("", "--precision int16", "--skip-padding", budget):
        bake(dense_path, flags)
    asked = [{*options} & {"precision", "skip_padding", "max_error"} for options in compiles]
    assert asked == [set(), {"precision"}, {"skip_padding"}, {"max_error"}]
    np.savez(sample, x=2 * X)
    bake(dense_path, budget)
    for x in (X, X.copy(), -X):
        bake(dense_path, compile_options={"max_error": 0.01, "inputs": {"x": x}})
    assert len(compiles) == 7


@pytest.mark.parametrize("flags", ["--no-such-flag", "--dim batch", "-O many", "'", "--help", "x"])
def test_a_wrong_variable_is_named(bake, dense_path, flags):
    with pytest.raises(InvalidArgument, match="ONNXKILN_OPTIONS"):
        bake(dense_path, flags)


def test_a_copied_cache_serves_and_is_not_written(bake, cache, tmp_path, monkeypatch):
    for scale in (1, 2):  # The two graphs are the same file.
        (tmp_path / f"built{scale}").mkdir()
        bake(save_external(tmp_path / f"built{scale}/m.onnx", scale * WEIGHTS))
        (tmp_path / f"built{scale}").rename(tmp_path / f"moved{scale}")
    shutil.copytree(cache / "artifacts", copy := tmp_path / "image/artifacts")
    monkeypatch.setenv("ONNXKILN_CACHE", str(copy.parent))
    stamps = lambda: {path: path.stat().st_ctime_ns for path in (copy, *copy.iterdir())}
    before = stamps()
    for scale in (1, 2):
        session = thin.InferenceSession(tmp_path / f"moved{scale}/m.onnx")
        check_dense(session.run(None, {"x": X}), X, scale * WEIGHTS)
    assert stamps() == before
    with pytest.raises(InvalidArtifact, match=r"moved1/m\.onnx.*To bake.*ONNXKILN_CACHE"):
        thin.InferenceSession(save_external(tmp_path / "moved1/m.onnx", 3 * WEIGHTS))


def test_the_programs_own_options_choose_the_entry(bake, dense_path):
    basic = stand_in.options(graph_optimization_level=1)
    bake(dense_path, options=basic)
    with pytest.raises(InvalidArtifact, match="these session options"):
        thin.InferenceSession(dense_path)
    bake(dense_path)
    assert level(thin.InferenceSession(dense_path.read_bytes(), basic)) == 1
    assert level(thin.InferenceSession(dense_path)) == 3


def test_the_last_run_decides_what_is_baked(bake, dense_path, compiles, monkeypatch):
    for flags, expected in (("", 3), ("-O 1", 1), ("", 3), ("-O 1", 1)):
        assert level(bake(dense_path, flags)) == expected
        assert level(thin.InferenceSession(dense_path)) == expected
    assert len(compiles) == 2
    monkeypatch.setenv("ONNXKILN_OPTIONS", "-O  1")
    assert level(thin.InferenceSession(dense_path)) == 1
    monkeypatch.setenv("ONNXKILN_OPTIONS", "-O 2")
    with pytest.raises(InvalidArtifact, match="ONNXKILN_OPTIONS"):
        thin.InferenceSession(dense_path)


@on_x86
def test_each_cpu_gets_the_best_code_that_it_can_run(bake, dense_path, monkeypatch):
    def chosen(features):
        with monkeypatch.context() as patch:
            patch.setattr(cpu, "features", lambda: frozenset(features))
            return thin.InferenceSession(dense_path).manifest.target["cpu"]

    newer = bake(dense_path, "--cpu x86-64-v2").manifest.target["features"]
    with pytest.raises(InvalidArtifact, match=r"lacks: cx16.*--cpu"):
        chosen(())
    bake(dense_path, "--cpu x86-64")
    assert (chosen(newer), chosen(())) == ("x86-64-v2", "x86-64")


def test_a_model_with_no_ranks_is_baked_for_those_of_its_runs(bake):
    model = parse("negate (float[] x) => (float[] y) { y = Neg(x) }").SerializeToString()
    bake(model).run(None, {"x": X})
    session = thin.InferenceSession(model)
    assert [arg.name for arg in session.get_inputs()] == ["x"]
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], -X)
    with pytest.raises(InvalidArtifact, match="To bake"):
        session.run(None, {"x": X[0]})


@pytest.mark.parametrize("lost", ["*.kiln", "*.label.json"])
def test_a_part_of_a_cache_is_a_miss_until_the_next_run(bake, dense_path, cache, lost):
    bake(dense_path)
    next(cache.glob(f"artifacts/{lost}")).unlink()
    with pytest.raises(InvalidArtifact, match="To bake"):
        thin.InferenceSession(dense_path)
    bake(dense_path)
    check_dense(thin.InferenceSession(dense_path).run(None, {"x": X}), X)

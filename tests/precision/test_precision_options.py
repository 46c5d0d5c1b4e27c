"""`--precision`, what the tools show of forms, and the refusals."""

import numpy as np
import onnx
import pytest
from budget_models import WIDTH, error, forms_by_node, layers, model, rows, weights
from tools.command_line import document, refuse, succeed

import onnxkiln
from onnxkiln_runtime.errors import InvalidArgument, Unsupported
from onnxkiln_runtime.system import cpu
from tests.frontend.model_runs import normal, parse, reference

FOREIGN = "x86-64-v3" if cpu.triple().startswith("aarch64") else "aarch64"


@pytest.fixture
def files(tmp_path):
    onnx.save(layers(), tmp_path / "model.onnx")
    np.savez(tmp_path / "sample.npz", **rows())
    return tmp_path / "model.onnx", tmp_path / "sample.npz"


def test_the_tools_show_the_forms_and_the_error(files):
    source, sample = files
    printed = succeed("compile", source, "--max-error", "1e-3", "-i", sample, "-i", sample)
    assert "int16 100%" in printed and "on 2 samples, within the budget of 0.001" in printed
    artifact = source.with_suffix(".kiln")
    shown = succeed("inspect", artifact, "--kernels")
    assert "matmul int16" in shown and printed.splitlines()[-1] in shown
    kernels = document("profile", artifact, "-i", sample, "--seconds", 0)["kernels"]
    assert {kernel["form"] for kernel in kernels if kernel["flops"]} == {"int16"}
    assert "already compiled, so --precision" in refuse("run", artifact, "--precision", "int8")


@pytest.mark.long
@pytest.mark.parametrize("flags", [("--max-error", "5e-2"), ("--precision", "int8")])
def test_verify_allows_what_was_asked_for(files, flags):
    source, sample = files
    verdict = document("verify", source, "-i", sample, *flags)
    assert verdict["agrees"] and 1e-3 < verdict["errors"]["y"] < verdict["tolerance"] < 0.21


def test_a_precision_reports_its_error_on_given_or_seeded_inputs(files):
    source, sample = files
    report = document("compile", source, "--precision", "int8", "-i", sample)["precision"]
    artifact = source.with_suffix(".kiln")
    (y,) = onnxkiln.InferenceSession(artifact).run(None, rows())
    assert report["error"] == pytest.approx(error(y, reference(layers())(rows())[0]), rel=1e-3)
    assert document("inspect", artifact, "--check")["precision"] == report
    assert "on seeded inputs" in succeed("compile", source, "--precision", "int8")


def test_sessions_of_one_model_in_two_precisions_are_cached_apart(files):
    def run(**options):
        return onnxkiln.InferenceSession(files[0], compile_options=options).run(None, rows())[0]

    exact = reference(layers())(rows())[0]
    errors = [error(y, exact) for y in (run(precision="int8"), run(precision="int16"), run())]
    assert 0.1 > errors[0] > 1e-3 > errors[1] > 1e-5 > errors[2]


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "table"), [("int16", "float16-weights"), ("int8", "int8-weights")]
)
def test_a_table_takes_the_nearest_form_that_it_has(build, name, table):
    graph = """g (int64[n] ids) => (float[n, 128] y) {
        e = Gather(table, ids) s = Softmax(e) y = MatMul(s, w) }"""
    session, report = build(parse(graph, table=normal(500, WIDTH), w=weights(0)), precision=name)
    assert forms_by_node(session) == {"e": table, "y": name} and report.error is None


@pytest.mark.long
def test_changed_labels_are_reported(build):
    twins = weights(0)[:, :1] + weights(2) * np.float32(1e-4)
    body, outputs = "y = MatMul(x, w) l = ArgMax<axis = 1>(y)", "float[n, 128] y, int64[n, 1] l"
    _, report = build(model(body, outputs, w=twins), precision="int8", inputs=rows())
    assert not report.labels_equal and 1e-3 < report.error < 0.1


@pytest.mark.long
def test_a_precision_for_another_machine_is_not_measured(files):
    printed = succeed("compile", files[0], "--precision", "int16", "--cpu", FOREIGN)
    assert "int16 100%" in printed and "not measured; this machine cannot run" in printed


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"max_error": 1e-3}, InvalidArgument, "needs real inputs"),
        ({"max_error": 1e-3, "inputs": []}, InvalidArgument, "needs real inputs"),
        *(
            ({"max_error": bad, "inputs": rows()}, InvalidArgument, "number above 0")
            for bad in (0, -1, np.nan, np.inf, "1e-3", True)
        ),
        ({"max_error": 1, "precision": "int8", "inputs": rows()}, InvalidArgument, "not both"),
        ({"inputs": rows()}, InvalidArgument, "only measure an error"),
        ({"max_error": 1, "inputs": [np.ones(3)]}, InvalidArgument, "dicts by name or files"),
        ({"max_error": 1, "inputs": [rows(), {"z": 1}]}, InvalidArgument, "sample 2"),
        ({"max_error": 1, "inputs": rows(), "cpu": FOREIGN}, Unsupported, "run the target"),
        ({"precision": "int3"}, InvalidArgument, "use float32, "),
        ({"precision": "tf32"}, Unsupported, "no tf32 kernels. It has float32, "),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_refusals(tmp_path, options, kind, message):
    with pytest.raises(kind, match=message):
        onnxkiln.compile(layers(), tmp_path / "m.kiln", **options)
    assert not list(tmp_path.iterdir())


def test_files_are_joined_until_a_sample_is_whole(tmp_path):
    onnx.save(model("y = Add(x, z)", inputs=", float[n, 128] z"), source := tmp_path / "m.onnx")
    np.save(part := tmp_path / "part.npy", rows()["x"])
    flags = ("compile", source, "--max-error", 1)
    assert document(*flags, *("-i", part) * 4)["precision"]["samples"] == 2
    assert "['z'] are missing" in refuse(*flags, *("-i", part) * 3)
    assert "this command reads it" in refuse(*flags, "-i", part, "-o", part)

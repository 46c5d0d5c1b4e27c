"""Tuning under an error budget, and what its records do to other compiles."""

import numpy as np
import pytest
from precision.budget_models import CPU, error, forms_by_node, model, rows

import onnxkiln
from onnxkiln.records.file import Choice, FormTimes, Hardware, append_records, read_records
from onnxkiln.tuning import measuring
from tests.frontend.model_runs import reference

DENSE = model("y = MatMul(x, w0)")
PROBLEM, SIZE = "matmul(f32[?, 128], constant f32[128, 128]) -> f32", 2 * 64 * 128
HARDWARE = Hardware("cpu", CPU, "some processor", 2)
BUDGET = {"max_error": 1e-3, "inputs": rows(), "cpu": CPU}


def compile_with(folder, records, **options):
    made = onnxkiln.compile(DENSE, folder / "m.kiln", records=records, **options)
    return made.records, forms_by_node(onnxkiln.InferenceSession(made.path))["y"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("times", "size", "form"),
    [
        ({"float32": 1, "int16": 1.1, "float16-weights": 1.2}, SIZE, ""),
        ({"float32": 1, "int16": 0.9, "float16-weights": 0.5}, SIZE, "float16-weights"),
        ({"float32": 1, "int16": 0.9, "float16-weights": 1, "int8": 0.1}, SIZE, "int16"),
        ({"float32": 1, "int16": 1.1, "float16-weights": 1.2}, 9 * SIZE, "int16"),
    ],
)
def test_measured_times_overrule_the_cost_model_but_not_the_budget(tmp_path, times, size, form):
    append_records(records := tmp_path / "r", [FormTimes(PROBLEM, HARDWARE, size, {}, times)])
    assert compile_with(tmp_path, records, **BUDGET)[1] == form


def test_records_of_a_cheaper_form_apply_only_to_a_compile_that_asks(tmp_path):
    times = FormTimes(PROBLEM, HARDWARE, SIZE, {}, {"float32": 1, "int16": 0.1})
    choice = Choice(f"{PROBLEM} in int16", HARDWARE, SIZE, {"fewest_rows": 24})
    append_records(records := tmp_path / "r", [times, choice])
    matches, form = compile_with(tmp_path, records, cpu=CPU)
    assert (matches.matched, matches.unused, form) == (0, 1, "")
    matches, form = compile_with(tmp_path, records, cpu=CPU, precision="int16")
    assert (matches.tuned, form) == (1, "int16")


@pytest.mark.long
def test_tuning_tries_each_form_and_records_the_winner(tmp_path, monkeypatch):
    def trial(bench, candidate, case, seconds, default_seconds, *more, real=measuring.Bench.trial):
        """In place of the clock, by which float16 weights are the fastest."""
        seconds = seconds and (1 if candidate.point.knobs["form"] == "float16-weights" else 2)
        return real(bench, candidate, case, seconds, default_seconds and 2, *more)

    monkeypatch.setattr(measuring.Bench, "trial", trial)
    monkeypatch.setattr(measuring.Change, "between", lambda *_: measuring.Change(2, 1))
    result = onnxkiln.tune(DENSE, records := tmp_path / "r", trials=3, **BUDGET)
    assert result.failures == 0 and result.kernels[0].changes["form"] == "float16-weights"
    found = read_records(records)
    assert {t.knobs["form"] for t in found.trials} == {"float32", "int16", "float16-weights"}
    assert found.form_times[-1].times == {"float32": 1, "int16": 1, "float16-weights": 0.5}
    assert compile_with(tmp_path, records, **BUDGET)[1] == "float16-weights"
    (y,) = onnxkiln.InferenceSession(tmp_path / "m.kiln").run(None, rows())
    assert error(y, reference(DENSE)(rows())[0]) < 1e-3
    assert compile_with(tmp_path, records, cpu=CPU)[1] == ""
    (y,) = onnxkiln.InferenceSession(tmp_path / "m.kiln").run(None, rows())
    np.testing.assert_allclose(y, reference(DENSE)(rows())[0], atol=1e-5)


@pytest.mark.long
def test_tuning_in_a_precision_keeps_that_form(tmp_path):
    onnxkiln.tune(DENSE, records := tmp_path / "r", trials=1, inputs=rows(), precision="int8")
    found = read_records(records)
    assert {record.problem for record in (*found.trials, *found.choices)} == {f"{PROBLEM} in int8"}
    assert not found.form_times and not any("form" in trial.knobs for trial in found.trials)

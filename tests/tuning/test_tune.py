import itertools
import os
import time

import numpy as np
import onnx
import pytest
from tools.command_line import refuse, succeed
from tuning import dense

import onnxkiln
from onnxkiln.codegen import program
from onnxkiln.codegen.host import steps
from onnxkiln.records.file import read_records
from onnxkiln.tuning import measuring
from onnxkiln_runtime.errors import InvalidArgument


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model.onnx").write_bytes(dense.MODEL)
    return tmp_path / "model.onnx"


def test_each_candidate_is_measured_at_every_size(tmp_path, model):
    records, sources = tmp_path / "r.jsonl", []
    for rows in (2, 90):
        np.savez(tmp_path / f"{rows}.npz", **dense.feeds(rows))
        sources += ["--inputs", tmp_path / f"{rows}.npz"]
    printed = succeed("tune", model, "--records", records, "--trials", 2, "--threads", 1, *sources)
    assert "Whole model, 90.npz" in printed
    assert "1 thread; 0 failed, 0 resumed" in printed
    found = read_records(records)
    sizes = [dense.problem_size(2), dense.problem_size(90)]
    assert [trial.size for trial in found.trials] == sizes * 3  # The default's, then two more.
    assert all(trial.seconds > 0 for trial in found.trials)
    assert [choice.size for choice in found.choices] == sizes
    made = onnxkiln.compile(model, tmp_path / "m.kiln", records=records)
    assert made.records.matched == 1
    dense.assert_right(made.path, 1, 2, 33, 90)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--records"),
        (["--records", "MODEL"], "not a file of tuning records"),
        (["--records", "no/such/folder"], "its folder does not exist"),
        (["--records", "R", "--seconds", 0], "must be positive"),
        (["--records", "R", "--seconds", 0.01], "The time ran out"),
        (["--records", "R", "--key", "board"], "both a tracker and a key"),
        (["--records", "R", "--tracker", "nowhere", "--key", "board"], "HOST:PORT"),
        (["--records", "R", "--inputs", "R"], "r.jsonl"),
    ],
    ids=str,
)
def test_refusals_name_the_cause_and_change_nothing(tmp_path, model, arguments, message):
    paths = {"MODEL": model, "R": tmp_path / "r.jsonl"}
    assert message in refuse("tune", model, *(paths.get(x, x) for x in arguments))
    assert (list(tmp_path.iterdir()), model.read_bytes()) == ([model], dense.MODEL)


@pytest.mark.long
def test_seeded_inputs_get_the_sizes_that_the_model_needs(tmp_path):
    model = onnx.load_from_string(dense.MODEL)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "depth"
    assert onnxkiln.tune(model, tmp_path / "r", trials=0, threads=1).confirmed
    with pytest.raises(InvalidArgument):
        onnxkiln.tune(model, tmp_path / "r", inputs={"x": np.ones((2, 3), np.float32)})


@pytest.mark.long
def test_a_wrong_crashing_or_hanging_candidate_costs_one_trial(tmp_path, model, monkeypatch):
    make_plan, link, fork = steps.make_plan, program.link, os.fork
    forks, faults = itertools.count(), {}

    def wrong(plan):
        for buffer, packed in plan.packed.items():
            arrange = lambda *arguments, right=packed.arrange: right(*arguments) * np.float32(1.01)
            plan.packed[buffer] = type(packed)(packed.source, arrange, packed.options)

    def on_loading(statement):
        source = tmp_path / f"{os.getpid()}.c"
        source.write_text(f"__attribute__((constructor)) static void f(void) {{ {statement} }}")
        program.link = lambda objects, triple: link([*objects, source], triple)

    # The first three forks build the model, the tapped model and the default's probe.
    ways = {
        3: wrong,
        4: lambda plan: os.kill(os.getpid(), 9),
        5: lambda plan: on_loading("__builtin_trap();"),
        6: lambda plan: on_loading("extern int pause(void); pause();"),
    }

    def counted_fork():
        faults["next"] = ways.get(next(forks), lambda plan: None)
        return fork()

    def faulty_plan(*arguments):
        faults["next"](plan := make_plan(*arguments))
        return plan

    monkeypatch.setattr(os, "fork", counted_fork)
    monkeypatch.setattr(steps, "make_plan", faulty_plan)
    monkeypatch.setattr(measuring, "_START_SECONDS", 10)
    result = onnxkiln.tune(model, tmp_path / "r", trials=5, threads=1)
    assert (result.trials, result.failures) == (5, 4)
    errors = sorted(trial.error for trial in read_records(tmp_path / "r").trials if trial.error)
    causes = ["build: it was ended by SIGKILL", "took over", "ended by SIG", "differs"]
    assert [cause in error for cause, error in zip(causes, errors)] == [True] * 4, errors


@pytest.mark.long
def test_the_time_limit_stops_a_build_that_hangs(tmp_path, model, monkeypatch):
    make_plan = steps.make_plan
    hanging = lambda kernel, target, knobs: (
        time.sleep(600 * bool(knobs)) or make_plan(kernel, target, knobs)
    )
    onnxkiln.compile(model, tmp_path / "m.kiln")
    monkeypatch.setattr(steps, "make_plan", hanging)
    result = onnxkiln.tune(model, tmp_path / "r", seconds=30)
    assert (result.trials, read_records(tmp_path / "r").choices) == (0, [])


@pytest.mark.long
def test_a_webgpu_kernel_is_tuned(tmp_path, model):
    records = tmp_path / "r"
    inputs = [dense.feeds(3), dense.feeds(70)]
    result = onnxkiln.tune(model, records, inputs=inputs, trials=3, target="webgpu")
    assert (result.trials, result.failures, result.confirmed) == (3, 0, True)
    assert all(kernel.schedule.startswith("gpu_") for kernel in result.kernels)
    assert result.kernels[0].changes == result.kernels[1].changes
    made = onnxkiln.compile(model, tmp_path / "m.kiln", records=records, target="webgpu")
    assert (made.records.matched, made.records.tuned) == (1, bool(result.kernels[0].changes))
    dense.assert_right(made.path, 3, 70)
    assert onnxkiln.compile(model, tmp_path / "m.kiln", records=records).records.foreign == 2

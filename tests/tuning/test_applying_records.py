import random
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
from tools.command_line import refuse, succeed
from tuning import dense

import onnxkiln
from onnxkiln.driver import Generator
from onnxkiln.options import CompileOptions
from onnxkiln.records.file import Choice, Hardware, append_records
from onnxkiln.records.matching import Matches, kernel_nodes, variants
from onnxkiln.tuning.space import Space
from onnxkiln_runtime.system import cpu


@pytest.fixture(scope="module")
def kernel():
    """The model's kernel, two of its settings, and a maker of choices for it."""
    generator = Generator(CompileOptions())
    (node,) = kernel_nodes(generator.lower(dense.MODEL)[0].function.body)
    space, rng = (
        Space(generator.backend.plan(node, {}), partial(generator.backend.plan, node)),
        random.Random(0),
    )
    hardware = Hardware("cpu", generator.backend.architecture, cpu.model_name(), 2)
    return SimpleNamespace(
        settings=[space.anywhere(rng).knobs for _ in range(2)],
        hardware=hardware,
        choice=lambda rows, knobs: Choice(dense.PROBLEM, hardware, dense.problem_size(rows), knobs),
    )


def compiled(folder, choices, name="m", **options):
    append_records(folder / f"{name}.jsonl", choices)
    records = folder / f"{name}.jsonl"
    return onnxkiln.compile(dense.MODEL, folder / f"{name}.kiln", records=records, **options)


def test_the_artifact_picks_the_winner_of_the_nearest_size(tmp_path, kernel):
    small, large = kernel.settings
    choices = [kernel.choice(100, large), kernel.choice(1, small), kernel.choice(10_000, {})]
    made = compiled(tmp_path, choices)
    assert (made.kernels, made.records) == (3, Matches(1, 1, 0, 0, 0, 0))
    session = onnxkiln.InferenceSession(made.path)
    rows = (1, 10, 11, 1000, 1001)
    assert [session.profile(dense.feeds(n))[0].index for n in rows] == [0, 0, 1, 1, 2]
    dense.assert_right(made.path, 0, *rows)


def test_the_latest_choice_decides_the_bytes(tmp_path, kernel):
    first, second = (kernel.choice(8, knobs) for knobs in kernel.settings)
    content = lambda name, *choices: compiled(tmp_path, choices, name).path.read_bytes()
    assert content("a", first, second) == content("b", second) != content("c", first)
    assert content("d", first, replace(first, knobs={})) == content("e")


def test_stale_and_foreign_choices_are_reported_and_skipped(tmp_path, kernel):
    good = kernel.choice(8, kernel.settings[0])
    skipped = [
        replace(good, knobs={"a knob that is gone": 1}),
        replace(good, size=1, knobs=dict.fromkeys(good.knobs, "a value that is gone")),
        replace(good, hardware=replace(kernel.hardware, name="Another CPU")),
        replace(good, hardware=replace(kernel.hardware, architecture="another")),
        replace(good, hardware=replace(kernel.hardware, target="webgpu")),
        replace(good, problem="of another model"),
    ]
    append_records(records := tmp_path / "r.jsonl", skipped)
    records.write_bytes(records.read_bytes() + b'{"onnxkiln_rec')
    (model := tmp_path / "model.onnx").write_bytes(dense.MODEL)
    assert (
        "The records match 0 kernels, 0 tuned; "
        "skipped 2 stale, 3 for other hardware, 1 for other kernels, 1 unreadable"
    ) in succeed("compile", model, "--records", records)
    assert model.with_suffix(".kiln").read_bytes() == compiled(tmp_path, []).path.read_bytes()
    assert "Cannot read the records" in refuse("compile", model, "--records", tmp_path / "none")


def test_naming_the_cpu_takes_records_of_another_machine(tmp_path, kernel):
    elsewhere = replace(kernel.hardware, name="A board")
    choice = replace(kernel.choice(8, kernel.settings[0]), hardware=elsewhere)
    assert compiled(tmp_path, [choice], cpu=elsewhere.architecture).records.tuned == 1


def test_each_measured_size_gets_its_own_setting():
    rng = random.Random(0)
    for _ in range(300):
        by_size = {rng.randrange(rng.choice([5, 10**9])): {"k": rng.randrange(3)} for _ in "abcd"}
        for size, knobs in by_size.items():
            assert [v.knobs for v in variants(by_size, size) if v.margin >= 0][-1] == knobs

import json
import random
from pathlib import Path

import pytest

from onnxkiln import OnnxKilnError
from onnxkiln.records.file import Choice, Hardware, Trial, append_records, read_records

STORED = Path(__file__).with_name("stored") / "version_1.jsonl"
HARDWARE = Hardware("cpu", "x86-64-v3", "Some CPU", 4)


def trials(count, problem="k"):
    knobs = lambda i: {"rows": i, "patch": "direct", "ahead": True, "shape": (2, 4)}
    return [Trial(problem, HARDWARE, 9, knobs(i), 1 + i, 2.0, {"f": 0.5}) for i in range(count)]


def test_records_come_back_as_written(tmp_path):
    choice = Choice("k", HARDWARE, 9, {"rows": 2})
    failed = Trial("k", HARDWARE, 9, {}, None, None, {}, 'line\n{"onnxkiln_records" in an error')
    append_records(tmp_path / "r", [*trials(2), choice])
    append_records(tmp_path / "r", [failed])
    found = read_records(tmp_path / "r")
    assert (found.trials, found.choices, found.unreadable) == ([*trials(2), failed], [choice], 0)
    assert [trial.speedup for trial in found.trials] == [2, 1, 0]


@pytest.mark.parametrize("join", ["append", "concatenate"])
def test_a_file_cut_anywhere_loses_only_the_cut_line(tmp_path, join):
    path, other = tmp_path / "r", tmp_path / "other"
    append_records(path, trials(3))
    append_records(other, trials(2, "later"))
    whole = path.read_bytes()
    for cut in [0, 1, 7, len(whole) - 1, *random.Random(0).sample(range(len(whole)), 60)]:
        path.write_bytes(whole[:cut])
        kept = trials(whole[: cut + 1].count(b"\n"))
        assert read_records(path).trials == kept
        if join == "append":
            append_records(path, trials(2, "later"))
        else:
            path.write_bytes(whole[:cut] + other.read_bytes())
        assert read_records(path).trials == [*kept, *trials(2, "later")]


@pytest.mark.parametrize(
    "damage",
    [
        {"onnxkiln_records": 3},
        {"kind": "other"},
        {"size": -1},
        {"size": 1.5},
        {"problem": []},
        {"onnxkiln_records": 1},
        {"knobs": {"rows": {}}},
        {"knobs": 3},
        {"hardware": {}},
        {"seconds": "fast"},
        {"seconds": -1},
        {"seconds": float("nan")},
        {"features": {"f": None}},
    ],
    ids=str,
)
def test_a_damaged_or_newer_line_is_counted_and_skipped(tmp_path, damage):
    path = tmp_path / "r"
    append_records(path, trials(1))
    path.write_text(json.dumps(json.loads(path.read_text()) | damage) + "\n" + path.read_text())
    found = read_records(path)
    assert (found.trials, found.unreadable) == (trials(1), 1)


def test_other_files_are_refused(tmp_path):
    (tmp_path / "notes").write_text('{"some": "json"}\n')
    with pytest.raises(OnnxKilnError, match="not a file of tuning records"):
        read_records(tmp_path / "notes")
    with pytest.raises(OnnxKilnError, match=r"Cannot read the records .*absent"):
        read_records(tmp_path / "absent")


def test_a_stored_file_of_version_1_is_read():
    found = read_records(STORED)
    (choice,) = found.choices
    assert (len(found.trials), found.unreadable) == (2, 0)
    assert choice.hardware == Hardware("cpu", "x86-64-v3", "AMD EPYC", 2)
    assert (choice.size, choice.knobs["patch"]) == (3072, "F(4,3)xF(2,3)")
    assert [round(trial.speedup, 2) for trial in found.trials] == [1, 1.43]

"""The benchmarks run, at the smallest budget. Their figures mean nothing here."""

import subprocess
import sys

import numpy as np
import pytest
from tools.command_line import ROOT
from tuning import dense

pytestmark = pytest.mark.long

BOTH_TUNERS = """
import pathlib, sys
from benchmarks.tuning.metaschedule import WORKLOADS, ours, theirs
small, folder = WORKLOADS["matmul"]._replace(x=(8, 32), w=(32, 32)), pathlib.Path(sys.argv[1])
print(ours(small, folder, 600, 1)[1], theirs(small, folder, 0, 2)[1])
"""


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_gain_and_search(tmp_path):
    (tmp_path / "model.onnx").write_bytes(dense.MODEL)
    np.savez(tmp_path / "case.npz", **dense.feeds(9))
    gain = python("-m", "benchmarks.tuning.gain", tmp_path, "--trials", 1, "--compare-seconds", 0)
    assert "Geometric mean" in gain
    search = python("-m", "benchmarks.tuning.search", tmp_path / "r", tmp_path, "--points", 2)
    assert "of random search's trials" in search


def test_metaschedule_is_stopped_when_its_time_is_over(tmp_path):
    assert python("-c", BOTH_TUNERS, tmp_path).split()[-2:] == ["1", "2"]

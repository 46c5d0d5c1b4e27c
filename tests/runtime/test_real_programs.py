"""Published programs that import onnxruntime give the same output on onnxkiln."""

import os
import subprocess

import numpy as np
import pytest

from benchmarks.programs import environment
from benchmarks.programs.environment import APPLICATIONS, HUGGING_FACE, HUGGING_FACE_PROGRAMS

pytestmark = pytest.mark.long


def outputs(python, programs, **installed):
    folder = python.parents[2]
    command = [python, "-m", "benchmarks.programs.run", folder / "tiny", folder / "out.npz"]
    variables = os.environ | environment.variables(python, **installed)
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    subprocess.run([*command, *programs], cwd=environment.ROOT, env=variables, check=True)
    return dict(np.load(folder / "out.npz"))


def assert_same(actual, expected, engine="onnxkiln.session"):
    assert actual["engine"] == engine and str(expected["engine"]).startswith("onnxruntime.")
    assert actual.keys() == expected.keys()
    for name in expected.keys() - {"engine"}:
        assert actual[name].shape == expected[name].shape, name
        distance = np.linalg.norm(actual[name] - expected[name])
        assert distance <= 1e-4 * np.linalg.norm(expected[name]), name


def test_optimum_and_sentence_transformers_with_and_without_the_real_package(tmp_path):
    python = environment.create(tmp_path / "environment", HUGGING_FACE)
    expected = outputs(python, HUGGING_FACE_PROGRAMS, alias=False, real=True)
    for real in (False, True):
        assert_same(outputs(python, HUGGING_FACE_PROGRAMS, alias=True, real=real), expected)


def test_piper_and_fastembed(tmp_path):
    programs = ["piper", "fastembed"]
    requirements = [APPLICATIONS[name] for name in programs]
    python = environment.create(tmp_path / "environment", requirements)
    expected = outputs(python, programs, alias=False, real=True)
    assert_same(outputs(python, programs, alias=True, real=False), expected)

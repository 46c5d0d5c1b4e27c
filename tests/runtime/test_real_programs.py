"""Published programs that import onnxruntime give the same output on onnxkiln."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.long


@pytest.mark.parametrize(
    ("program", "requirement"), [("piper", "piper-tts==1.8.*"), ("fastembed", "fastembed==0.10.*")]
)
def test_same_output(tmp_path, program, requirement):
    packages = tmp_path / "packages"
    install = ["uv", "pip", "install", "-q", "--python", sys.executable, "--target", packages]
    subprocess.run([*install, requirement, "huggingface_hub"], check=True)

    def output(engine):
        script, saved = Path(__file__).with_name("real_programs.py"), tmp_path / f"{engine}.npy"
        subprocess.run([sys.executable, script, program, engine, packages, saved], check=True)
        return np.load(saved)

    expected, actual = output("onnxruntime"), output("onnxkiln")
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= 1e-4 * np.linalg.norm(expected)

"""`import onnxruntime` gives onnxkiln, beside the real package and without it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
from onnxruntime.datasets import get_example

import onnxkiln_alias

RUNTIME = Path(onnxkiln_alias.__file__).parents[1]


@pytest.fixture
def python(tmp_path):
    """Runs code in a Python that has read `onnxkiln.pth`. A thin one has NumPy alone."""
    (tmp_path / "sitecustomize.py").write_text(f"import site; site.addsitedir({str(RUNTIME)!r})")

    def python(code, *arguments, thin=False, **variables):
        paths = [str(tmp_path), os.environ.get("PYTHONPATH", "")]
        if thin:
            for folder in Path(numpy.__file__).parents[1].glob("numpy*"):
                (tmp_path / folder.name).symlink_to(folder)
            code, paths = f"import sitecustomize\n{code}", paths[:1]
        environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths)}
        command = [sys.executable, *(["-S"] if thin else []), "-c", code, *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return python


def test_the_variable_loads_nothing_until_it_is_needed(python):
    code = "import sys; print([m for m in sys.modules if m.startswith(('onnx', 'numpy'))])"
    assert python(code) == python(code, ONNXKILN_AS_ONNXRUNTIME="0") == "[]\n"
    assert python(code, ONNXKILN_AS_ONNXRUNTIME="1") == "['onnxkiln_alias']\n"


def test_install_covers_this_process_and_its_children(python, dense_path):
    code = """import importlib.util, subprocess, sys, onnxkiln, pytest
onnxkiln.install_as_onnxruntime()
onnxkiln.install_as_onnxruntime()
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, NoSuchFile, NotImplemented
assert importlib.util.find_spec("onnxruntime") and onnxruntime.OrtValue is onnxkiln.OrtValue
assert onnxruntime.capi._pybind_state.Fail is onnxruntime.capi.onnxruntime_pybind11_state.Fail
session = onnxruntime.InferenceSession(sys.argv[1])
assert type(session) is onnxkiln.InferenceSession
with pytest.raises(InvalidArgument):
    session.run(None, {"x": [1]})
subprocess.run([sys.executable, "-c", "import onnxruntime as ort; print(ort.InferenceSession)"])"""
    assert "onnxkiln.session.InferenceSession" in python(code, dense_path)


def test_the_real_packages_tools_work_or_say_why_not(python, dense_path, tmp_path):
    code = """import sys, numpy, onnx, onnxruntime.backend, pytest
from onnxruntime.datasets import get_example
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.tools.onnx_model_utils import optimize_model
from pathlib import Path
quantize_dynamic(sys.argv[1], sys.argv[2])
onnx.checker.check_model(sys.argv[2])
with pytest.raises(ImportError, match="native library"):
    import onnxruntime.quantization.matmul_nbits_quantizer
with pytest.raises(UserWarning, match="native library"):
    optimize_model(Path(sys.argv[1]), Path(sys.argv[2]))
[y] = onnxruntime.backend.run(get_example("sigmoid.onnx"), numpy.zeros((3, 4, 5), "f"))
assert (y == 0.5).all() and "libonnxruntime" not in (maps := open("/proc/self/maps").read())
assert "onnxruntime_pybind11_state" not in maps"""
    python(code, dense_path, tmp_path / "small.onnx", ONNXKILN_AS_ONNXRUNTIME="1")


def test_a_thin_runtime_stands_in_with_no_real_package(python, cache):
    import onnxkiln

    onnxkiln.InferenceSession(model := get_example("sigmoid.onnx"))
    code = """import importlib.metadata as metadata, importlib.util, sys, numpy, onnxruntime
from onnxruntime.transformers.io_binding_helper import TypeHelper
assert metadata.version("onnxruntime") == onnxruntime.__version__
assert "onnxruntime" not in [distribution.name for distribution in metadata.distributions()]
assert not importlib.util.find_spec("onnxruntime.quantization")
session = onnxruntime.InferenceSession(sys.argv[1])
assert TypeHelper.get_io_numpy_type_map(session) == {"x": numpy.float32, "y": numpy.float32}
print(type(session), session.run(None, {"x": numpy.zeros((3, 4, 5), "f")})[0].mean())"""
    printed = python(code, model, thin=True, ONNXKILN_AS_ONNXRUNTIME="1")
    assert printed.startswith("<class 'onnxkiln_runtime.") and printed.endswith(" 0.5\n")


def test_the_commands_compare_with_the_real_package(python):
    code = """import atexit, sys
from onnxkiln.cli import main
atexit.register(lambda: print(__import__("onnxruntime").InferenceSession))
sys.argv[1:] = ["--version"]
main()"""
    assert "<class 'onnxruntime.capi" in python(code, ONNXKILN_AS_ONNXRUNTIME="1")

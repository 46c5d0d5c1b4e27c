"""Installs the project as its users do, and uses it outside the checkout with no C compiler."""

import json
import os
import shutil
import subprocess
import sys
from stat import S_ISREG

import numpy as np
import onnxruntime
import pytest
from command_line import DIGITS, IMAGES, ROOT

import onnxkiln

pytestmark = pytest.mark.long
UV = shutil.which("uv")


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the project's files, as they are now."""
    folder = tmp_path_factory.mktemp("clone")
    for name in call(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        call("git", *command, cwd=folder)
    return folder


@pytest.fixture
def use(tmp_path):
    """Runs a program of a new environment, whose `bin` is all that is on PATH."""
    call(UV, "venv", "--python", sys.executable, tmp_path / "env")
    programs = tmp_path / "env" / "bin"
    bare = {"PATH": str(programs), "HOME": str(tmp_path)}
    yield lambda name, *arguments: call(programs / name, *arguments, cwd=tmp_path, env=bare)
    shutil.rmtree(tmp_path / "env")


def install(folder, requirement):
    """With pip, which is stricter than uv and ignores its settings."""
    call(
        UV, "tool", "run", "pip", "--python", folder / "env", "install", "--no-compile", requirement
    )


def assert_right(probabilities):
    (expected,) = onnxruntime.InferenceSession(DIGITS).run(None, dict(np.load(IMAGES)))
    np.testing.assert_allclose(probabilities, expected, atol=1e-5)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_compiles_and_runs(source, clone, use, tmp_path):
    # uv links the dependencies from its cache, where pip would copy a gigabyte.
    call(UV, "pip", "install", "--python", tmp_path / "env", "-r", clone / "pyproject.toml")
    if source == "wheel":
        call(UV, "build", "--out-dir", tmp_path / "dist", clone)
        install(tmp_path, next(tmp_path.glob("dist/*.whl")))
    else:
        install(tmp_path, f"git+{clone.as_uri()}")
    use("onnxkiln", "compile", DIGITS, "-o", "digits.kiln")
    use("onnxkiln", "run", "digits.kiln", "--inputs", IMAGES, "--outputs", "out.npz")
    assert_right(np.load(tmp_path / "out.npz")["probabilities"])
    use("onnxkiln", "profile", "digits.kiln", "--seconds", "0", "--html", "profile.html")
    use("onnxkiln", "export", "digits.kiln", "-o", "c")
    assert json.loads(use("onnxkiln", "verify", DIGITS, "--json"))["reference"] == "onnx.reference"
    for command in (["tune", DIGITS, "--records", "r.jsonl"], ["tracker", "--port", "0"]):
        with pytest.raises(AssertionError, match=r"pip install 'onnxkiln\[tune\]'"):
            use("onnxkiln", *command)

    onnxkiln.compile(DIGITS, tmp_path / "here.kiln")
    assert (tmp_path / "here.kiln").read_bytes() == (tmp_path / "digits.kiln").read_bytes()


def test_the_runtime_brings_numpy_alone_and_runs_an_artifact(clone, use, tmp_path):
    install(tmp_path, clone / "runtime")
    listed = json.loads(call(UV, "pip", "list", "--format=json", "--python", tmp_path / "env"))
    assert sorted(package["name"] for package in listed) == ["numpy", "onnxkiln-runtime"]
    onnxkiln.compile(DIGITS, tmp_path / "digits.kiln")
    program = f"""
import numpy, onnxkiln_runtime
session = onnxkiln_runtime.InferenceSession("digits.kiln")
numpy.save("out.npy", session.run(None, dict(numpy.load({str(IMAGES)!r})))[0])
"""
    use("python", "-c", program)
    assert_right(np.load(tmp_path / "out.npy"))


def without_nccl(folder):
    """XGBoost asks for it, and uses it only across several GPUs."""
    (folder / "excluded.txt").write_text("nvidia-nccl-cu12\nnvidia-nccl-cu13\n")
    return "--excludes", folder / "excluded.txt"


def test_installing_and_removing_leaves_other_packages_as_they_were(clone, use, tmp_path):
    environment = ("--python", tmp_path / "env")
    add = (UV, "pip", "install", *environment, *without_nccl(tmp_path))

    def packages():
        listed = json.loads(call(UV, "pip", "list", "--format=json", *environment))
        return {package["name"] for package in listed}

    def files():
        found = (path for path in (tmp_path / "env").rglob("*") if "__pycache__" not in path.parts)
        return {
            path: (s.st_ino, s.st_size) for path in found if S_ISREG((s := path.stat()).st_mode)
        }

    call(*add, "xgboost", "onnxruntime")
    own, before = packages(), files()
    for requirement in (clone, f"{clone}[tune]", clone / "runtime"):
        call(*add, requirement)
        assert before.items() <= files().items()
        call(UV, "pip", "uninstall", *environment, *packages() - own)
        assert files() == before
    use("python", "-c", "import onnxruntime, xgboost")


# Between them, these reach every dependency, and each use of multiprocessing.
SAMPLE = (
    "tests/tools/test_commands.py",
    "tests/runtime/test_changed_weights.py",
    "tests/runtime/test_process.py",
    "tests/runtime/test_stored_artifact.py",
    "tests/formats/test_text_operators.py",
    "tests/tuning/test_fleet_and_resuming.py::test_a_fleet_survives_the_loss_of_a_worker",
)


def run_sample(python, resolution, clone, folder):
    call(UV, "venv", "--python", python, folder / "env")
    python = folder / "env" / "bin" / "python"
    add = (UV, "pip", "install", "--python", python, *without_nccl(folder))
    call(*add, "--resolution", resolution, "-r", clone / "pyproject.toml", "--extra", "tune")
    (folder / "chosen.txt").write_text(call(UV, "pip", "freeze", "--python", python))
    tools = ("pytest", "pytest-xdist", "onnxruntime", "--editable", clone)
    call(*add, "--constraint", folder / "chosen.txt", *tools)
    own = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    for command in ([], ["compile"], ["tune"]):
        assert "Usage" in call(python, "-m", "onnxkiln", *command, "--help", env=own)
    call(python, "-m", "pytest", "-q", "-n0", "-m", "", *SAMPLE, cwd=clone, env=own)
    shutil.rmtree(folder / "env")


def test_the_lowest_stated_versions(clone, tmp_path):
    run_sample(sys.executable, "lowest-direct", clone, tmp_path)


def test_the_newest_python(clone, tmp_path):
    """`.ci/run` puts it on PATH."""
    run_sample("3.14", "highest", clone, tmp_path)


def test_a_fresh_clone_runs_the_quickstart_and_the_tests_with_uv(clone):
    fresh = {name: value for name, value in os.environ.items() if name != "VIRTUAL_ENV"}
    printed = call(UV, "run", "tutorials/01_quickstart.py", cwd=clone, env=fresh)
    assert "Correct: 357 of 360" in printed
    call(UV, "run", "pytest", "--collect-only", "-q", cwd=clone, env=fresh)

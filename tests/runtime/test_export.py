"""Exported models, run from C and by TVM's loader."""

import gc
import os
import platform
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import stand_in
from small_models import BIAS, WEIGHTS, check_dense, dense_input, divide_and_pick, parse

import onnxkiln
from onnxkiln.codegen.native.link import c_compiler
from onnxkiln.export import export
from onnxkiln_runtime import errors
from onnxkiln_runtime.format.manifest import Port

HERE = platform.machine()
FOREIGN = "aarch64" if HERE == "x86_64" else "x86_64"
MACHINES = [HERE, pytest.param(FOREIGN, marks=pytest.mark.long)]


def exported(model, folder, name, machine=HERE):
    onnxkiln.compile(model, folder / f"{name}.kiln", cpu=None if machine == HERE else machine)
    return export(folder / f"{name}.kiln", folder)


def run_c(source, folder, name, *arguments, machine=HERE):
    build = [*c_compiler(f"{machine}-linux-gnu"), "-O1", "-Wall", "-Werror", source, "-L."]
    subprocess.run(
        [*build, f"-I{folder}", f"-lkiln_{name}", "-o", "program"], cwd=folder, check=True
    )
    emulator = [] if machine == HERE else [f"qemu-{machine}", "-L", f"/usr/{machine}-linux-gnu"]
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder)}
    command = [*emulator, "./program", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("machine", MACHINES)
def test_the_example_runs(tmp_path, machine):
    model = parse(
        """layer (float[n, 4] x) => (float[n, 3] y) {
            positive = Exp(x)
            y = MatMul(positive, weights)
        }""",
        weights=WEIGHTS,
    )
    names = [path.name for path in exported(model, tmp_path, "a-1", machine)]
    assert names == ["libkiln_a_1.so", "kiln_a_1.h", "kiln_a_1.weights", "example.c"]
    done = run_c("example.c", tmp_path, "a_1", "kiln_a_1.weights", "20000", machine=machine)
    heading, numbers = done.stdout.split("]")
    assert (done.returncode, heading) == (0, "y: float32[20000, 3")
    np.testing.assert_allclose(np.array(numbers.split(), float), np.resize(WEIGHTS.sum(0), 8), 1e-4)


def test_the_example_has_sizes_that_suit_an_image_model(tmp_path):
    model = parse(
        "stem (float[n, channels, height, width] x) => (float[a, b, c, d] y) { y = Conv(x, w) }",
        w=np.ones((2, 3, 5, 5), np.float32),
    )
    exported(model, tmp_path, "stem")
    assert run_c("example.c", tmp_path, "stem").stdout.startswith("y: float32[1, 2, 220, 220] 0")


@pytest.mark.parametrize("machine", MACHINES)
def test_a_c_program_gets_results_and_errors(tmp_path, machine):
    exported(divide_and_pick(), tmp_path, "pick", machine)
    done = run_c(Path(__file__).with_name("pick.c"), tmp_path, "pick", machine=machine)
    absent, first, division, index, clash, last = done.stdout.splitlines()
    assert (done.returncode, first, last) == (0, "2: 10 2", "2: 5 2")
    assert "Cannot read absent" in absent and "3" in clash and "{" not in clash
    assert "division by zero" in division and "div_0" in division
    assert index == "Gather node 'gather_1': index 9 is out of range [-3, 3)"


def test_tvm_loads_the_same_library(dense_path, tmp_path):
    import tvm

    module = tvm.runtime.load_module(str(exported(dense_path, tmp_path, "dense")[0]))
    x, bias = dense_input(5000), tvm.runtime.tensor(BIAS)
    outputs = module["main"](tvm.runtime.tensor(x), bias)
    for wrong, kind, message in [
        ((bias,), TypeError, "takes 2 inputs"),
        ((bias, bias), TypeError, "'x' must be a contiguous float32 tensor of rank 2"),
        ((1.5, bias), TypeError, "'x' must be"),
        ((tvm.runtime.tensor(WEIGHTS), bias), RuntimeError, "Axis 1 of input 'x'"),
    ]:
        with pytest.raises(kind, match=message):
            module["main"](*wrong)
    del module
    gc.collect()
    check_dense([np.from_dlpack(output) for output in outputs], x)


def test_tvm_gets_the_errors_of_a_run(artifact, tmp_path):
    import tvm

    main = tvm.runtime.load_module(str(export(artifact, tmp_path)[0]))["main"]

    def run(feed):
        return np.from_dlpack(main(*map(tvm.runtime.tensor, feed.values()))).tolist()

    with pytest.raises(RuntimeError, match=r"node 'the/add'.* out of range"):
        run(stand_in.feed([-1]))
    with pytest.raises(RuntimeError, match=r"sizes 3 and -4 clash in \{node\}"):
        run(stand_in.feed([1], stand_in.CHECK, 3, -4))
    assert run(stand_in.feed([1, 2])) == [101, 102]


def test_names_stay_text_and_missing_features_are_refused(tmp_path):
    name = 'y"*/ MODEL $x\\\n%s é??/'
    outputs = [replace(stand_in.MANIFEST.outputs[0], name=name)]
    export(stand_in.write(tmp_path / "odd.kiln", outputs=outputs), tmp_path)
    assert run_c("example.c", tmp_path, "odd").stdout == f"{name}: int64[1]\n"
    target = stand_in.MANIFEST.target | {"features": ["avx9000"]}
    export(stand_in.write(tmp_path / "odd.kiln", target=target), tmp_path)
    assert "lacks the feature avx9000" in run_c("example.c", tmp_path, "odd").stderr


@pytest.mark.parametrize("words", [1, stand_in.MAPPED_WORDS])
def test_damaged_weights_are_refused(tmp_path, words):
    weights = export(stand_in.write(tmp_path / "m.kiln", words=words), tmp_path)[2]
    assert run_c("example.c", tmp_path, "m").returncode == 0
    whole = weights.read_bytes()
    for content, message in [(b"\1" + whole[1:], "is damaged"), (whole[:-1], "is cut short")]:
        weights.write_bytes(content)
        assert message in run_c("example.c", tmp_path, "m").stderr


def test_models_keep_their_own_code_and_no_descriptor(tmp_path):
    import tvm

    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    x, mains = tvm.runtime.tensor(np.float32([1, -2])), []
    for op_type in ("Neg", "Relu"):
        model = parse(f"unary (float[n] x) => (float[n] y) {{ y = {op_type}(x) }}")
        library, before = exported(model, tmp_path, op_type)[0], descriptors()
        mains.append(tvm.runtime.load_module(str(library))["main"])
        mains[-1](x)
        assert descriptors() == before
    assert [np.from_dlpack(main(x)).tolist() for main in mains] == [[-1, 2], [1, 0]]


def test_what_needs_python_is_refused(tmp_path):
    path = stand_in.write(tmp_path / "m.kiln", outputs=[Port(name="y", dtype="string", rank=1)])
    with pytest.raises(errors.Unsupported, match=r"'y' is a tensor\(string\)"):
        export(path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_model_may_have_the_name_of_generated_code(tmp_path):
    export(stand_in.write(tmp_path / "main.kiln"), tmp_path)
    assert run_c("example.c", tmp_path, "main").stdout == "y: int64[1]\n"

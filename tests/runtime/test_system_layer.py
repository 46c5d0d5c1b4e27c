"""What is particular to an operating system or a processor stays in its own files."""

import platform
import subprocess
import sys

import pytest

from onnxkiln.codegen.native.link import SUPPORT, c_compiler
from onnxkiln.codegen.native.systems import LINUX, system_of
from onnxkiln.codegen.target import find_target
from onnxkiln_runtime.errors import Unsupported
from onnxkiln_runtime.format.artifact import Artifact
from onnxkiln_runtime.system import cpu

HERE = platform.machine()
# Between them, these have every feature that generated code may need.
RICHEST = {"x86_64": ("sapphirerapids", "alderlake", "znver5"), "aarch64": ("neoverse-v2",)}
PRINT_FEATURES = """
#include "support.h"
#include <stdio.h>
int main(int count, char **words) {
    for (int i = 1; i < count; i++)
        if (!first_missing_feature((const char *[]){words[i], NULL})) puts(words[i]);
}"""


def needed_features(machine):
    return {feature for name in RICHEST[machine] for feature in find_target(name).features}


def features_found_by_c(folder, machine, emulated_cpu=None):
    (folder / "main.c").write_text(PRINT_FEATURES)
    sources = ["main.c", SUPPORT / "cpu.c", SUPPORT / LINUX.os_source]
    build = [*c_compiler(f"{machine}-linux-gnu"), "-O2", f"-I{SUPPORT}", *sources, "-o", "main"]
    subprocess.run([*build, *LINUX.link_flags], cwd=folder, check=True)
    command = ["./main", *needed_features(machine)]
    if emulated_cpu:
        libraries = [] if machine == HERE else ["-L", f"/usr/{machine}-linux-gnu"]
        command = [f"qemu-{machine}", "-cpu", emulated_cpu, *libraries, *command]
    return set(subprocess.check_output(command, cwd=folder, text=True).split())


def test_c_and_python_find_the_same_features(tmp_path):
    assert features_found_by_c(tmp_path, HERE) == needed_features(HERE) & cpu.features()


@pytest.mark.parametrize(("machine", "source"), [("x86_64", "cpu.c"), ("aarch64", "os_linux.c")])
def test_c_knows_every_feature_that_code_may_need(machine, source):
    table = (SUPPORT / source).read_text()
    assert not {feature for feature in needed_features(machine) if f'{{"{feature}",' not in table}


@pytest.mark.long
@pytest.mark.parametrize(
    ("machine", "emulated_cpu", "like"),
    [
        ("x86_64", "Nehalem", "x86-64-v2"),
        ("x86_64", "Haswell", "x86-64-v3"),
        ("aarch64", "cortex-a53", "cortex-a53"),
        ("aarch64", "neoverse-n1", "neoverse-n1"),
        ("aarch64", "max", "neoverse-v2"),
    ],
)
def test_c_finds_the_features_of_other_processors(tmp_path, machine, emulated_cpu, like):
    assert features_found_by_c(tmp_path, machine, emulated_cpu) == set(find_target(like).features)


@pytest.mark.long
@pytest.mark.parametrize("triple", ["x86_64-windows-gnu", "aarch64-macos"])
def test_only_the_os_file_needs_linux(tmp_path, triple):
    compiler = [sys.executable, "-m", "ziglang", "cc", "-target", triple, "-Wall", "-Werror"]
    for source in SUPPORT.glob("*.c"):
        if not source.name.startswith("os_"):
            subprocess.run([*compiler, "-c", source, "-o", tmp_path / "object"], check=True)


def test_an_artifact_holds_none_of_the_code_for_exports(artifact):
    code = Artifact(artifact).code
    assert b"overcommit_memory" in code and b"cgroup" not in code and b"dlopen" not in code


def test_other_systems_are_refused():
    with pytest.raises(Unsupported, match="x86_64-unknown-freebsd"):
        system_of("x86_64-unknown-freebsd")
    code = "import sys, numpy; sys.platform = 'freebsd14'; import onnxkiln_runtime"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.endswith("onnxkiln runs on Linux, and this system is freebsd14.\n")


def test_a_plain_run_imports_only_what_it_uses(artifact):
    code = """import sys, onnxkiln_runtime as rt
rt.InferenceSession(sys.argv[1]).run(None, {"x": [1], "control": [0, 1, 1]})
print(*(name for name in sys.modules if name.startswith("onnxkiln")))
assert all(getattr(rt, name) and name in dir(rt) for name in rt.__all__)"""
    modules = subprocess.check_output([sys.executable, "-c", code, artifact], text=True).split()
    unused = {"gpu", "operators", "host_steps", "values", "io_binding", "custom_ops", "hardware"}
    assert "onnxkiln_runtime.execution.program" in modules
    assert not unused & {name.rpartition(".")[2] for name in modules}

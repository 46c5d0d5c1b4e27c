"""Follows the deployment page's Dockerfile, with a plain virtual environment for each stage."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from test_real_programs import assert_same

from benchmarks.programs.environment import APPLICATIONS, ROOT
from onnxkiln_runtime.system import cpu

pytestmark = pytest.mark.long

PROGRAMS = ["magika", "faster_whisper"]
APP = f"""import sys
from programs import run
sys.argv[1:] = ["models", "out.npz", *{PROGRAMS}]
run.main()
"""
LEFT_OUT = shutil.ignore_patterns(".*", "__pycache__", "tests")


class Stage:
    def __init__(self, folder, context):
        self.app, self._context = folder / "app", context
        self.app.mkdir(parents=True)
        subprocess.run(["uv", "venv", "-q", "--seed", "-p", sys.executable, folder / "env"])
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("ONNX", "PYTHON"))}
        path = f"{folder / 'env/bin'}{os.pathsep}{os.environ['PATH']}"
        self.variables = inherited | {"PATH": path, "VIRTUAL_ENV": str(folder / "env")}

    def shell(self, command):
        done = subprocess.run(
            command, shell=True, cwd=self.app, env=self.variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    def follow(self, instruction, text, earlier):
        match instruction, text.split():
            case "WORKDIR", ["/app"]:
                pass
            case "COPY", ["--from=bake", source, destination]:
                shutil.copytree(earlier.app / source.removeprefix("/app/"), self.app / destination)
            case "COPY", [*sources, destination]:
                target = self.app / destination
                target.mkdir(parents=True, exist_ok=True)
                for source in (self._context / name for name in sources):
                    if source.is_dir():
                        shutil.copytree(source, target, dirs_exist_ok=True)
                    else:
                        shutil.copy(source, target)
            case "ENV", pairs:
                self.variables |= dict(p.replace("/app", str(self.app)).split("=") for p in pairs)
            case "RUN", ["pip", "install", *_]:
                # uv links the packages from its cache, where pip would download a gigabyte.
                self.shell(f"uv {text.partition('&&')[0]}")
                self.shell(text)
            case "RUN", _:
                self.shell(
                    text if "avx2" in cpu.features() else text.replace("x86-64-v3", "native")
                )
            case "CMD", _:
                self.command = " ".join(json.loads(text))
            case _:
                pytest.fail(f"This test cannot follow {instruction} {text}")

    def outputs(self, command):
        self.shell(command)
        return dict(np.load(self.app / "out.npz"))


def test_two_applications_run_from_a_baked_cache(tmp_path):
    context = tmp_path / "context"
    shutil.copytree(ROOT, context / "onnxkiln", ignore=LEFT_OUT)
    shutil.copytree(ROOT / "benchmarks/programs", context / "app/programs", ignore=LEFT_OUT)
    (context / "app/main.py").write_text(APP)
    (context / "app/requirements.txt").write_text("\n".join(map(APPLICATIONS.get, PROGRAMS)))

    page, stages = (ROOT / "docs/deployment.md").read_text(), []
    dockerfile = page.partition("```dockerfile\n")[2].partition("```")[0]
    for instruction, text in re.findall(r"^([A-Z]+) (.*)$", dockerfile, re.M):
        if instruction == "FROM":
            stages.append(Stage(tmp_path / f"stage{len(stages)}", context))
        else:
            stages[-1].follow(instruction, text, stages[0])
    bake, image = stages

    installed = {one["name"] for one in json.loads(image.shell("pip list --format=json"))}
    assert {name for name in installed if re.search("onnx|tvm|zig", name)} == {"onnxkiln-runtime"}
    stamps = lambda: {path: path.stat().st_ctime_ns for path in (image.app / "cache").rglob("*")}
    before, expected = stamps(), bake.outputs(f"ONNXKILN_AS_ONNXRUNTIME=0 {image.command}")
    assert_same(image.outputs(image.command), expected, "onnxkiln_runtime.api.model_session")
    assert stamps() == before
    shutil.rmtree(tmp_path)

"""Runs the tutorials, and every command and snippet of the manual."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import DIGITS, IMAGES, ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "benchmarks" / "README.md"]
TUTORIALS = sorted(ROOT.glob("tutorials/[0-9]*.py"))
BLOCK = re.compile(r"(?:<!-- covered by (\S+) -->\s*)?^```(\w*)\n(.*?)^```$", re.M | re.S)

# A page's blocks run in order, and its Python blocks share their names.
RUNNER = """
import json, subprocess, sys
names = {"__name__": "__main__"}
for language, code in json.loads(sys.argv[1]):
    print(code, flush=True)
    if language == "python":
        exec(code, names)
    else:
        subprocess.run(["bash", "-euo", "pipefail", "-c", code], check=True)
"""


def run_python(folder, *arguments):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command, environment = [sys.executable, *arguments], os.environ | {"PATH": path}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def relative(path):
    return str(path.relative_to(ROOT))


def test_the_quickstart_recognises_the_digits(tmp_path):
    assert "Correct: 357 of 360" in run_python(tmp_path, TUTORIALS[0])


@pytest.mark.long
@pytest.mark.parametrize("tutorial", TUTORIALS[1:], ids=relative)
def test_tutorial_runs(tutorial, tmp_path):
    assert run_python(tmp_path, tutorial).strip()


@pytest.mark.long
@pytest.mark.parametrize("page", PAGES, ids=relative)
def test_blocks_run(page, tmp_path):
    shutil.copy(DIGITS, tmp_path / "model.onnx")
    shutil.copy(IMAGES, tmp_path / "inputs.npz")
    for name in ("tutorials", "benchmarks", "runtime", "tests"):
        (tmp_path / name).symlink_to(ROOT / name)
    blocks = [
        (language, code)
        for elsewhere, language, code in BLOCK.findall(page.read_text())
        if not elsewhere and language in ("sh", "python")
    ]
    run_python(tmp_path, "-c", RUNNER, json.dumps(blocks))


@pytest.mark.parametrize("page", PAGES, ids=relative)
def test_links_and_blocks_point_somewhere(page):
    text = page.read_text()
    for elsewhere, language, _ in BLOCK.findall(text):
        assert language in ("sh", "python", "text", "c", "json", "toml", "diff", "dockerfile")
        assert (ROOT / elsewhere).exists()
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", text))
    for link in re.findall(r"\]\((?!\w+:|#)([^)#]+)", prose):
        assert (page.parent / link).exists(), link


def test_the_readme_leads_to_every_page_and_tutorial():
    readme = PAGES[0].read_text()
    assert [path for path in map(relative, PAGES[1:] + TUTORIALS) if path not in readme] == []

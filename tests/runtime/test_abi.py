"""abi.h against Python's view of it, and libraries of different releases in one process."""

import ctypes
import gc
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import stand_in
from stand_in import WEIGHT, feed, open_session

import onnxkiln_runtime as rt
from onnxkiln.codegen.native import link
from onnxkiln_runtime.format import abi
from onnxkiln_runtime.format.artifact import write_artifact
from onnxkiln_runtime.system import cpu

RELEASED = Path(__file__).with_name("version_1") / f"{platform.machine()}.kiln"
CONSTANTS = {name: value for name, value in vars(abi).items() if type(value) is int}

# What libraries in users' hands expect of each other. Never edit these: add a version.
POOL_WORDS = {
    1: {
        "job": ("run", "kernel", "args", "tasks", "scratch_bytes"),
        "launch": (
            *("job.run", "job.kernel", "job.args", "job.tasks", "job.scratch_bytes"),
            *("threads", "grain", "process", "scratch", "while_waiting"),
        ),
        "pool": ("run", "threads"),
    }
}


def assert_holds_in_c(folder, facts):
    lines = ["#include <stddef.h>", '#include "abi.h"']
    lines += [f'_Static_assert({fact}, "");' for fact in facts]
    (folder / "facts.c").write_text("\n".join(lines))
    command = [*link.c_compiler(cpu.triple()), f"-I{link.SUPPORT}", "-c", "facts.c"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def layout(name, structure):
    yield f"sizeof({name}) == {ctypes.sizeof(structure)}"
    for member, _ in structure._fields_:
        field = getattr(structure, member)
        yield f"offsetof({name}, {member}) == {field.offset}"
        yield f"sizeof((({name} *)0)->{member}) == {field.size}"


def word_layout(name, members):
    fields = [(member, ctypes.c_int64) for member in members]
    return layout(name, type(name, (ctypes.Structure,), {"_fields_": fields}))


def test_python_sees_what_the_header_declares(tmp_path):
    facts = [f"{name} == {value}" for name, value in CONSTANTS.items()]
    facts += [*layout("context", abi.Context), *layout("binding", abi.Binding)]
    facts += [*word_layout("offer", abi.OFFER_WORDS), *word_layout("event", abi.EVENT_WORDS)]
    facts += word_layout("port", abi.PORT_WORDS)
    assert_holds_in_c(tmp_path, facts)
    with pytest.raises(AssertionError, match="static assertion failed"):
        assert_holds_in_c(tmp_path, word_layout("offer", abi.OFFER_WORDS[::-1]))


def test_python_has_every_constant_of_the_header():
    code = re.sub(r"/\*.*?\*/", "", (link.SUPPORT / "abi.h").read_text(), flags=re.DOTALL)
    # The runtime asks each library for its pool's version.
    assert set(re.findall(r"\b[A-Z][A-Z_]+\b", code)) == {*CONSTANTS, "POOL_VERSION"}


def test_the_job_interface_changes_only_with_its_version(tmp_path):
    version = max(POOL_WORDS)
    facts = [fact for item in POOL_WORDS[version].items() for fact in word_layout(*item)]
    assert_holds_in_c(tmp_path, [f"POOL_VERSION == {version}", *facts])


@pytest.fixture
def open_sharing():
    gc.collect()  # Of earlier sessions, whose pools would be shared too.
    rt.set_global_thread_pool_sizes(4, 1)
    yield lambda path: open_session(path, use_per_session_threads=False)
    rt.set_global_thread_pool_sizes(0, 0)


def threads():
    return set(os.listdir("/proc/self/task"))


def check_released(session):
    x = np.arange(2_000_000, dtype=np.float32).reshape(-1, 2)
    [scaled] = session.run(["scaled"], {"x": x, "rows": [0], "words": ["a"], "items": [[7]]})
    np.testing.assert_array_equal(scaled, x * [2, -3])


def check_new(session):
    x = np.arange(10_000)
    np.testing.assert_array_equal(session.run(None, feed(x, a=3))[0], 3 * (x + WEIGHT))
    with pytest.raises(rt.OnnxKilnError, match="out of range"):
        session.run(None, feed([0] * 9999 + [-1]))


@pytest.mark.parametrize("order", [1, -1], ids=["released pool", "new pool"])
def test_a_released_artifact_shares_a_pool_with_a_new_one(artifact, open_sharing, order):
    (owner_path, check_owner), (guest_path, check_guest) = [
        (RELEASED, check_released),
        (artifact, check_new),
    ][::order]
    before = threads()
    owner, guest = open_sharing(owner_path), open_sharing(guest_path)
    check_guest(guest)
    workers = threads() - before
    check_owner(owner)
    assert len(workers) == 3 and threads() - before == workers
    owner.close()
    check_guest(guest)
    assert threads() - before == workers


@pytest.mark.parametrize("order", [1, -1])
def test_another_job_interface_gets_its_own_pool(tmp_path, monkeypatch, open_sharing, order):
    future = shutil.copytree(link.SUPPORT, tmp_path / "native")
    header = re.sub(r"_VERSION = \d+", "_VERSION = 99", (future / "abi.h").read_text())
    moved_members = header.replace("    job job;", "    int64_t priority;\n    job job;")
    (future / "abi.h").write_text(moved_members)
    context = (future / "context.c").read_text()
    (future / "context.c").write_text(context.replace("(launch){j,", "(launch){.job = j,"))
    monkeypatch.setattr(link, "SUPPORT", future)
    code = link.link([Path(stand_in.__file__).with_suffix(".c")], cpu.triple())
    write_artifact(tmp_path / "future.kiln", stand_in.MANIFEST, code, [np.array(WEIGHT)])

    before = threads()
    cases = [(RELEASED, check_released), (tmp_path / "future.kiln", check_new)][::order]
    sessions = [(open_sharing(path), check) for path, check in cases * 2]
    for session, check in sessions:
        check(session)
    assert len(threads() - before) == 2 * 3

"""Weights that are damaged before an artifact is opened, or overwritten while it is open."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import zipfile

import numpy as np
import pytest
import stand_in
from stand_in import MAPPED_WORDS, feed, open_session, resident_mb

from onnxkiln_runtime import errors
from onnxkiln_runtime.format.artifact import Artifact
from onnxkiln_runtime.format.checksum import column_checksum


def start_of_weights(path):
    with zipfile.ZipFile(path) as archive:
        return archive.start_dir - archive.getinfo("weights.bin").file_size


def write_at(path, offset, content):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(content)


@pytest.mark.parametrize("words", [1, 5000, MAPPED_WORDS])
@pytest.mark.parametrize("has_quick_checksum", [True, False])
def test_damaged_weights_are_refused(tmp_path, words, has_quick_checksum):
    path = stand_in.write(tmp_path / "m.kiln", words=words)
    if not has_quick_checksum:
        path.write_bytes(path.read_bytes().replace(b"column-checksum", bytes(15)))
    assert open_session(path).run(None, feed([0])) == [stand_in.WEIGHT]
    write_at(path, start_of_weights(path) + 8 * words - 1, b"\x80")
    for source in (path, path.read_bytes()):
        with pytest.raises(errors.InvalidArtifact, match=r"checksum of weights\.bin"):
            open_session(source)


def test_the_checksum_notices_flips_zeros_and_swaps():
    rng = np.random.default_rng(0)
    original = rng.integers(1, 256, 2_200_003, np.uint8)
    whole = column_checksum(original.data)
    for size, kind in list(itertools.product([4, 8, 64, 512, 4096], range(3))) * 20:
        content = original.copy()
        pieces = content[: len(content) // size * size].reshape(-1, size)
        at = rng.choice([0, len(pieces) - 65, rng.integers(len(pieces) - 64)])
        pair = [at, at + 2 ** rng.integers(7)]
        if kind == 0:
            pieces[pair, -1] ^= 128  # The signs of two floats.
        else:
            pieces[pair] = pieces[pair[::-1]] if kind == 1 else 0
        assert column_checksum(content.data) != whole, (size, kind, pair)


def test_the_check_leaves_no_weights_resident(tmp_path):
    path = stand_in.write(tmp_path / "m.kiln", words=8 << 20)
    before = resident_mb()
    artifact = Artifact(path)
    assert len(artifact.weights) == 64 << 20 and resident_mb() - before < 8


def test_small_weights_outlast_their_file(tmp_path):
    session = open_session(path := stand_in.write(tmp_path / "m.kiln", weight=1, words=5000))
    shutil.copyfile(stand_in.write(tmp_path / "other.kiln", weight=2, words=5000), path)
    assert session.run(None, feed([0])) == [1]
    path.write_bytes(b"")
    assert session.run(None, feed([0])) == [1]


@pytest.mark.parametrize("change", ["same size", "smaller", "emptied", "cut", "edited", "moved"])
def test_a_run_refuses_mapped_weights_that_were_overwritten(tmp_path, change):
    session = open_session(path := stand_in.write(tmp_path / "m.kiln", 1, MAPPED_WORDS))
    assert session.run(None, feed([0])) == [1]
    other = stand_in.write(tmp_path / "other.kiln", 2, 1 if change == "smaller" else MAPPED_WORDS)
    match change:
        case "emptied" | "cut":
            os.truncate(path, 0 if change == "emptied" else 1 << 20)
        case "edited":
            write_at(path, start_of_weights(path), b"\x02")
        case "moved":
            shutil.copyfile(other, path.rename(tmp_path / "old.kiln"))
        case _:
            shutil.copyfile(other, path)
    for run in (session.profile, lambda inputs: session.run(None, inputs)):
        with pytest.raises(errors.InvalidArtifact, match=r"m\.kiln was overwritten"):
            run(feed([0]))


def test_harmless_changes_to_a_mapped_file_stop_no_run(tmp_path):
    session = open_session(path := stand_in.write(tmp_path / "m.kiln", 1, MAPPED_WORDS))
    for change in (
        lambda: os.utime(path, (0, 0)),
        lambda: path.write_bytes(path.read_bytes()),
        lambda: stand_in.write(path, 2, MAPPED_WORDS),
        path.unlink,
    ):
        change()
        assert session.run(None, feed([0])) == [1]


@pytest.mark.parametrize("delay", [0.01, 0.02, 0.03, 0.04])
def test_a_file_is_cut_short_in_the_middle_of_a_run(tmp_path, delay):
    path = stand_in.write(tmp_path / "m.kiln", 1, MAPPED_WORDS)
    session = open_session(path, intra_op_num_threads=4)
    threading.Timer(delay, os.truncate, (path, 0)).start()
    with pytest.raises(errors.InvalidArtifact, match="was overwritten"):
        while True:
            assert (session.run(None, feed(np.zeros(100_000), a=100))[0] == 100).all()


@pytest.mark.parametrize(
    "cause", ["pages[0]", "os.kill(os.getpid(), signal.SIGBUS); time.sleep(9)"]
)
def test_other_bus_errors_reach_the_earlier_handler(tmp_path, cause):
    code = f"""import mmap, os, resource, signal, sys, time, onnxkiln_runtime
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
session = onnxkiln_runtime.InferenceSession(sys.argv[1])
file = open(sys.argv[1], "r+b")
pages = mmap.mmap(file.fileno(), 0)
file.truncate(0)
{cause}"""
    path = stand_in.write(tmp_path / "m.kiln", words=MAPPED_WORDS)
    command = [sys.executable, "-X", "faulthandler", "-c", code, path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == -signal.SIGBUS and "Bus error" in done.stderr

"""Runs `onnxkiln` as a user does, but in this process, which spares each test TVM's import."""

import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from onnxkiln.cli import main

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "tutorials" / "digits" / "model.onnx"
IMAGES = DIGITS.with_name("images.npz")


class Finished(NamedTuple):
    status: int
    out: str
    err: str


def attempt(*arguments):
    out, err = StringIO(), StringIO()
    with patch.object(sys, "argv", ["onnxkiln", *map(str, arguments)]):
        with redirect_stdout(out), redirect_stderr(err):
            try:
                main()
            except SystemExit as end:
                code = end.code or 0
    if isinstance(code, str):
        return Finished(1, out.getvalue(), err.getvalue() + code)
    return Finished(code, out.getvalue(), err.getvalue())


def succeed(*arguments):
    finished = attempt(*arguments)
    assert (finished.status, finished.err) == (0, ""), finished.out
    return finished.out


def refuse(*arguments):
    finished = attempt(*arguments)
    assert finished.status != 0
    return finished.err


def document(*arguments):
    return json.loads(succeed(*arguments, "--json"))

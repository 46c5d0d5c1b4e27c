"""An artifact of format version 1 opens and runs, in this release and in every later one."""

import platform
from pathlib import Path

import numpy as np
import pytest
from stand_in import open_session

from onnxkiln_runtime.errors import InvalidArgument

STORED = Path(__file__).with_name("version_1") / f"{platform.machine()}.kiln"


def test_version_1():
    session = open_session(STORED, intra_op_num_threads=2)
    x = np.arange(200_000, dtype=np.float32).reshape(-1, 2)
    feed = {"x": x, "rows": [1, -1], "words": ["a", "é"], "items": [[7]]}
    picked, scaled, loud, longer = session.run(None, feed)
    np.testing.assert_array_equal(scaled, x * [2, -3])
    np.testing.assert_array_equal(picked, scaled[[1, -1]])
    assert loud.tolist() == ["a!", "é!"]
    assert [item.tolist() for item in longer] == [[7], [2, -3]]
    assert session.run(["picked"], feed | {"scale": [1, 1]})[0][0].tolist() == [2, 3]
    assert any("Gather" in time.step.op_types for time in session.profile(feed))
    with pytest.raises(InvalidArgument, match="out of range"):
        session.run(None, feed | {"rows": [len(x)]})

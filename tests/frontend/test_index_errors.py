"""An index that is out of range is reported with its node, its value and the range."""

import re

import numpy as np
import pytest

from onnxkiln_runtime.errors import InvalidArgument

from .model_runs import compiled, normal, parse

LEVELS = [*(pytest.param(k, marks=pytest.mark.long) for k in range(3)), 3]


def refuses(run, feeds, node, index, size):
    message = f"{node}: index {index} is out of range [-{size}, {size})"
    with pytest.raises(InvalidArgument, match=f"^{re.escape(message)}$"):
        run(feeds)


@pytest.mark.parametrize(
    ("op_type", "indices", "updates"),
    [
        ("Gather", [37], None),
        ("GatherElements", [37, 4], None),
        ("GatherND", [37, 1], None),
        ("ScatterElements", [37, 4], [37, 4]),
        ("ScatterND", [37, 1], [37, 4]),
    ],
)
def test_each_operator_names_its_index(op_type, indices, updates):
    model = parse(
        f"""g (float[n,4] x, int64{indices} i) => (float[] y) {{
            [pick] picked = {op_type}(x, i{", new" if updates else ""})
            y = Tanh(picked)
        }}""",
        new=normal(*updates or []),
    )
    run, x = compiled(model), normal(5, 4)
    for position, bad in [(0, 5), (13, -6), (36, 2**63 - 1), (21, -(2**63))]:
        i = np.full(indices, 4)
        i.flat[position] = bad
        refuses(run, {"x": x, "i": i}, f"{op_type} node 'pick'", bad, 5)
    assert np.isfinite(run({"x": x, "i": np.full(indices, -5)})[0]).all()


@pytest.mark.parametrize("level", LEVELS)
def test_lookups_that_are_fused_or_share_a_kernel_are_told_apart(level):
    model = parse(
        """g (int32[n] a, int32[n] b, int32[n] c, int32[n] d) => (float[n,8] y, float[n,8] z) {
            [a] first = Gather(words, a)
            [b] second = Gather(places, b)
            y = Add(first, second)
            [c] third = Gather(words, c)
            [d] fourth = Gather(places, d)
            z = Add(third, fourth)
        }""",
        words=normal(9, 8),
        places=normal(9, 8, seed=1),
    )
    run, good = compiled(model, opt_level=level), np.zeros(3, np.int32)
    for name in "abcd":
        feeds = dict.fromkeys("abcd", good) | {name: np.int32([1, 9, 2])}
        refuses(run, feeds, f"Gather node '{name}'", 9, 9)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("indices", [[1, 3, 5], [5, 3, 1], [-2, -4, -6], [-6, -4, -2], [0, 5, 1]])
def test_a_constant_index_is_checked_against_a_free_size(level, indices):
    model = parse("g (float[n,2] x) => (float[3,2] y) { [pick] y = Gather(x, i) }", i=indices)
    run, x = compiled(model, opt_level=level), normal(6, 2)
    np.testing.assert_array_equal(run({"x": x})[0], x[indices])
    refuses(run, {"x": x[:5]}, "Gather node 'pick'", max(indices, key=abs), 5)

"""ORT_PARALLEL: what runs at once, and that the results stay the same."""

import random
import threading

import numpy as np
import pytest
import stand_in
from small_models import parse

import onnxkiln

AXIS = np.array(0)
STATEMENTS = [
    "{y} = CumSum({a}, axis)",
    "{y} = Sub({a}, {b})",
    "{y}r = Unsqueeze({a}, axes)\n {y} = Squeeze({y}r, axes)",
    # A size that is known only at run time.
    "{y}m = Less({a}, {b})\n {y}c = Compress({a}, {y}m)\n {y}s = Size({y}c)\n {y} = Add({b}, {y}s)",
    """{y} = If(flag) <
        then_branch = yes () => (int64[n] {y}t) {{
            {y}p = CumSum({a}, axis)
            {y}q = CumSum({b}, axis)
            {y}t = Sub({y}p, {y}q)
        }},
        else_branch = no () => (int64[n] {y}e) {{ {y}e = Identity({b}) }}>""",
    """{y} = Loop(trips, flag, {a}) <
        body = step (int64 {y}i, bool {y}c, int64[n] {y}s) => (bool {y}d, int64[n] {y}n) {{
            {y}d = Identity({y}c)
            {y}p = CumSum({y}s, axis)
            {y}q = Add({b}, {y}i)
            {y}r = CumSum({y}q, axis)
            {y}n = Sub({y}p, {y}r)
        }}>""",
]


def parallel():
    return stand_in.options(execution_mode=1, inter_op_num_threads=3, intra_op_num_threads=2)


def test_branches_run_at_once():
    """Each branch waits for the other, so this ends only if both are running."""
    meeting = threading.Barrier(2, timeout=30)

    @onnxkiln.numpy_op("my", "Meet")
    def meet(x):
        meeting.wait()
        return x

    model = parse(
        """fork (float[n] x) => (float[n] y) {
            stem = CumSum(x, axis)
            twice = Add(stem, stem)
            left = my.Meet(twice)
            negated = Neg(stem)
            right = my.Meet(negated)
            y = Sub(left, right)
        }""",
        axis=AXIS,
    )
    options = parallel()
    options.register_custom_op(meet)
    session = onnxkiln.InferenceSession(model.SerializeToString(), options)
    assert session.run(None, {"x": [1, 2]})[0].tolist() == [3, 9]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 12))]
)
def test_random_graphs_agree_with_onnxruntime(seed):
    import onnxruntime

    rng, names, lines = random.Random(seed), ["a", "b"], []
    for index in range(16):
        a, b = rng.choices(names, k=2)
        names.append(f"v{index}_")
        lines.append(rng.choice(STATEMENTS).format(y=names[-1], a=a, b=b))
    outputs = ", ".join(f"int64[n] {name}" for name in names[-6:])
    model = parse(
        f"tangle (int64[n] a, int64[n] b, bool flag) => ({outputs}) {{ {' '.join(lines)} }}",
        axis=AXIS,
        axes=AXIS[None],
        trips=np.array(2),
    ).SerializeToString()
    ours, theirs = onnxkiln.InferenceSession(model, parallel()), onnxruntime.InferenceSession(model)
    values = np.random.default_rng(seed)
    for run in range(30):
        a, b = values.integers(-3, 4, (2, rng.choice([2, 50, 20_000])))
        feed = {"a": a, "b": b, "flag": np.array(run % 3 > 0)}
        np.testing.assert_array_equal(ours.run(None, feed), theirs.run(None, feed))

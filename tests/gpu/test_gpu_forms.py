"""TF32 and float16 forms, against the fake driver."""

import numpy as np
import pytest

import onnxkiln
import onnxkiln_runtime as rt
from onnxkiln_runtime.errors import Unsupported
from tests.frontend.model_runs import normal, parse, reference

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("fake")]

W = normal(70, 45)
DENSE = "g (float[n, 70] x) => (float[n, 45] y) { y = MatMul(x, w) }"


def errors(actual, expected, axis=None):
    return np.linalg.norm(actual - expected, axis=axis) / np.linalg.norm(expected, axis=axis)


def forms(session):
    return {step.form for step in session.manifest.steps} - {""}


@pytest.mark.parametrize("form", ["tf32", "float16"])
def test_rows_and_columns_of_any_size_keep_their_accuracy(build, form):
    rows, columns = 10.0 ** np.linspace(-20, 20, 70)[:, None], 10.0 ** np.linspace(-9, 9, 45)
    x, w = (normal(70, 70) * rows).astype("f4"), (W * columns).astype("f4")
    x[3, 5], x[4, 6], x[5] = np.nan, np.inf, 0
    session = rt.InferenceSession(build(parse(DENSE, w=w), "cuda", precision=form))
    assert forms(session) == {form}
    (y,), exact = session.run(None, {"x": x}), (x[..., None].astype("f8") * w).sum(1)
    np.testing.assert_array_equal(y[3:6], exact[3:6])
    each = errors(y[6:] / columns, exact[6:] / columns, axis=1)
    assert each.min() > 1e-5 and each.max() < 1e-3
    (few,) = session.run(None, {"x": x[:2]})
    assert errors(few / columns, exact[:2] / columns, axis=1).max() < 1e-3


def test_a_grouped_convolution_in_float16(build):
    graph = "g (float[1, 10, 6, 7] x) => (float[1, 18, 4, 5] y) { y = Conv<group = 2>(x, w) }"
    sizes = np.exp2(np.arange(18, dtype="f4"))[:, None, None]
    net, x = parse(graph, w=normal(18, 5, 3, 3) * sizes[..., None]), {"x": normal(1, 10, 6, 7)}
    session = rt.InferenceSession(build(net, "cuda", precision="float16"))
    assert forms(session) == {"float16"}
    assert errors(session.run(None, x)[0] / sizes, reference(net)(x)[0] / sizes) < 1e-3


@pytest.mark.parametrize(("budget", "chosen"), [(1e-3, {"float16"}), (1.2e-4, set())])
def test_a_budget_chooses_among_them(tmp_path, budget, chosen):
    x, dense = normal(40, 70), parse(DENSE, w=W)
    made = onnxkiln.compile(dense, tmp_path / "m", target="cuda", inputs={"x": x}, max_error=budget)
    session = rt.InferenceSession(made.path)
    assert forms(session) == chosen
    measured = errors(session.run(None, {"x": x})[0], x.astype("f8") @ W)
    assert measured == pytest.approx(made.precision.error, abs=1e-6)


def test_a_gpu_with_no_tensor_cores_has_neither(build):
    with pytest.raises(Unsupported, match=r"It has float32\.$"):
        build(parse(DENSE, w=W), "cuda", gpu_arch="sm_75", precision="tf32")

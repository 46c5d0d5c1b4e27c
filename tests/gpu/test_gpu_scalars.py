"""Scalar functions on the GPU against NumPy, corner cases included."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from onnxkiln_runtime.errors import Fail, InvalidArgument, Unsupported
from tests.frontend.model_runs import parse

from .gpu_models import cpu_steps, schedules

pytestmark = pytest.mark.long

_SIZES = np.concatenate([np.geomspace(1e-30, 3e37, 300), np.linspace(0, 12, 400), [0.5, 1, 2, 89]])
FLOATS = np.concatenate([_SIZES, -_SIZES, [np.inf, -np.inf, np.nan]]).astype("f4")
_NAMED_ALIKE = "Exp Log Sqrt Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"
UNARY = {
    **{name: getattr(np, name.lower()) for name in _NAMED_ALIKE.split()},
    "Round": np.rint,
    "Neg": np.negative,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Relu": lambda x: np.maximum(x, 0),
}


def type_name(dtype):
    number = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return onnx.TensorProto.DataType.Name(number).lower()


def apply(load, nodes, arrays, results):
    """Runs `nodes` on vectors named a, b and so on, all on the GPU."""
    feeds = dict(zip("abc", arrays))
    inputs = ", ".join(f"{type_name(x.dtype)}[n] {name}" for name, x in feeds.items())
    outputs = ", ".join(f"{type_name(dtype)}[n] y{k}" for k, dtype in enumerate(results))
    body = " ".join(f"y{k} = {node}" for k, node in enumerate(nodes))
    session = load(parse(f"g ({inputs}) => ({outputs}) {{ {body} }}"))
    assert not cpu_steps(session)
    return session.run(None, feeds)


def pairs(values):
    return [grid.ravel() for grid in np.meshgrid(values, values)]


@np.errstate(all="ignore")
def test_functions_of_one_float(load):
    results = apply(load, [f"{name}(a)" for name in UNARY], [FLOATS], ["f4"] * len(UNARY))
    for (name, function), actual in zip(UNARY.items(), results):
        expected = function(FLOATS.astype("f8")).astype("f4")
        periodic = name in ("Sin", "Cos", "Tan")
        np.testing.assert_allclose(
            actual, expected, 2e-5, 1e-8 if periodic else 1e-37, err_msg=name
        )


@np.errstate(all="ignore")
def test_functions_of_two_floats(load):
    sizes = [0, 0.3, 1, 2, 3, 7.5, 33, 40, 1e10, np.inf]
    a, b = pairs(np.array([*sizes, *np.negative(sizes), np.nan], "f4"))
    exact = {"Max": np.maximum, "Min": np.minimum, "Mod<fmod = 1>": np.fmod}
    exact |= {"Less": np.less, "Equal": np.equal, "GreaterOrEqual": np.greater_equal}
    expected = [function(a, b) for function in exact.values()]
    nodes = [f"{name}(a, b)" for name in (*exact, "Pow")]
    *results, power = apply(load, nodes, [a, b], [*(x.dtype for x in expected), "f4"])
    for name, actual, right in zip(exact, results, expected):
        np.testing.assert_array_equal(actual, right, name)
    np.testing.assert_allclose(power, np.power(a, b), 2e-5, 1e-37)
    assert power[(a == -3) & (b == 3)] == -27


@np.errstate(all="ignore")
def test_casts_between_float_types_are_exact(load):
    halves = np.arange(2**16).astype("u2").view("f2")
    wide = halves.astype("f4")
    between = (wide + np.roll(wide, 1)) / 2  # Ties.
    between[::2] *= np.float32(1.0001)
    nodes = ["Cast<to = 1>(a)", "Cast<to = 10>(b)", "Cast<to = 16>(b)", "IsNaN(b)"]
    expected = [wide, between.astype("f2"), between.astype(ml_dtypes.bfloat16), np.isnan(between)]
    results = apply(load, nodes, [halves, between], [x.dtype for x in expected])
    for actual, right in zip(results, expected):
        np.testing.assert_array_equal(actual.astype("f4"), right.astype("f4"))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "i4", "u4"])
@np.errstate(all="ignore")
def test_integers_wrap_at_their_own_width(load, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    a, b = pairs(np.array([low, low + 1, -7, -1, 1, 2, 5, 9, 33, high]).astype(dtype))
    b[b == 0] = 3
    expected = {
        "Add(a, b)": a + b,
        "Sub(a, b)": a - b,
        "Mul(a, b)": a * b,
        "Div(a, b)": (a - np.fmod(a, b)) // b,
        "Mod(a, b)": a % b,
        "Abs(a)": abs(a),
        "BitwiseNot(a)": ~a,
        "Less(a, b)": a < b,
        "Cast<to = 3>(a)": a.astype("i1"),
    }
    if low == 0:
        expected['BitShift<direction = "LEFT">(a, b)'] = a << b
        expected['BitShift<direction = "RIGHT">(a, b)'] = a >> b
    results = apply(load, expected, [a, b], [x.dtype for x in expected.values()])
    for (node, right), actual in zip(expected.items(), results):
        np.testing.assert_array_equal(actual, right, node)


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64"])
def test_negative_constants_keep_their_bits(load, dtype):
    text = f"""g ({dtype}[n] a) => ({dtype}[n] filled, {dtype}[n] product) <{dtype} c = {{-3}}> {{
        n = Shape(a)
        filled = ConstantOfShape<value = {dtype}[1] {{-1}}>(n)
        product = Mul(a, c)
    }}"""
    session, a = load(parse(text)), np.arange(-4, 5, dtype=dtype)
    assert not cpu_steps(session)
    np.testing.assert_array_equal(session.run(None, {"a": a}), [np.full(9, -1), a * -3])


@pytest.mark.parametrize(
    ("node", "fits", "too_large"),
    [
        ("Max(a, b)", (-(2**31), 2**31 - 1, 2**31 - 1), (2**32, 1, 2**32)),
        ("Add(a, b)", (2**30, 2**30 - 1, 2**31 - 1), (2**30, 2**30, 2**31)),
        ("Sub(a, b)", (-(2**30), 2**30, -(2**31)), (2**30, -(2**30), 2**31)),
        ("Mul(a, b)", (-65536, 32768, -(2**31)), (65536, 65536, 2**32)),
    ],
)
def test_an_int64_is_right_or_an_error(load, target, node, fits, too_large):
    session = load(parse(f"g (int64[1] a, int64[1] b) => (int64[1] y) {{ [it] y = {node} }}"))
    run = lambda a, b, _: session.run(None, {"a": [a], "b": [b]})[0].item()
    if target == "webgpu":
        with pytest.raises(Unsupported, match=r"int64 in node 'it'.*does not fit"):
            run(*too_large)
    else:
        assert run(*too_large) == too_large[2]
    assert run(*fits) == fits[2]


def test_a_range_never_wraps(load, target):
    graph = "g (int64 a, int64 b, int64 c) => (int64[?] y) { y = Range(a, b, c) }"
    session, feed = load(parse(graph)), {"a": 5, "b": 2**33, "c": 2**30}
    if target == "webgpu":
        with pytest.raises(Unsupported, match="does not fit"):
            session.run(None, feed)
    else:
        assert session.run(None, feed)[0].tolist() == list(range(*feed.values()))


def test_an_index_never_wraps_in_a_tensor_that_is_not_stored(load):
    graph = """g (float[n, 1] a, float[m] b) => (float[1, 1] y) {
        sums = Add(a, b) y = ReduceMax(sums) }"""
    feed = {"a": np.zeros((2**16, 1), "f4"), "b": np.zeros(2**16, "f4")}
    with pytest.raises(Unsupported, match="4294967296 does not fit"):
        load(parse(graph)).run(None, feed)


def test_float64_runs_where_it_is_exact(load, target):
    session = load(parse("g (double[n] a) => (double[n] y) { y = Exp(a) }"))
    a = np.linspace(-3, 3, 7)
    np.testing.assert_allclose(session.run(None, {"a": a})[0], np.exp(a), 1e-14)
    (schedule,) = schedules(session)
    assert schedule.endswith("on the CPU: float64" if target == "webgpu" else "gpu_elements")


def test_a_fault_names_its_node_and_ends_only_that_run(load):
    graph = """g (int32[k, 300] x, int64[n] i, int32 d) => (int32[n, 300] y, int32[k, 300] z) {
        [pick] y = Gather(x, i) [share] z = Div(x, d) }"""
    session, x = load(parse(graph)), np.arange(600, dtype="i4").reshape(2, 300)
    for rows, index in ((2, 2), (2, -3), (0, 0)):
        with pytest.raises(InvalidArgument, match=r"^Gather node 'pick': an index is out of range"):
            session.run(None, {"x": x[:rows], "i": [0, index], "d": 1})
    with pytest.raises(Fail, match="division by zero in node 'share'"):
        session.run(None, {"x": x, "i": [0], "d": 0})
    y, z = session.run(None, {"x": x, "i": [-1], "d": 2})
    assert (y == x[1]).all() and (z == x // 2).all()

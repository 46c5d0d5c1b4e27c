"""The rules of arithmetic in docs/operators.md, at every optimisation level."""

from fractions import Fraction
from itertools import product

import numpy as np
import pytest

from .model_runs import assert_close, compiled, interpreted, normal, parse, reference

every_level = pytest.mark.parametrize(
    "level", [*(pytest.param(k, marks=pytest.mark.long) for k in range(3)), 3]
)
f32 = np.float32

ATAN2 = """
    ratio = Div(y, x)
    slope = Atan(ratio)
    above = Greater(y, zero)
    left = Less(x, zero)
    higher = Add(slope, pi)
    lower = Sub(slope, pi)
    turned = Where(above, higher, lower)
    phase = Where(left, turned, slope)
"""


@every_level
def test_a_scaled_row_of_padding_has_an_even_softmax(level):
    model = parse(
        """g (float[n,k] x, float[n,k] mask) => (float[n,k] y, float[n,k] log, float[n,k] sharp) {
            masked = Add(x, mask)
            scores = Mul(masked, scale)
            y = Softmax(scores)
            log = LogSoftmax(scores)
            steep = Mul(x, large)
            sharp = Softmax(steep)
        }""",
        scale=f32(0.3),
        large=f32(1e10),
    )
    mask = np.zeros((4, 37), f32)
    mask[0], mask[1] = np.finfo(f32).min, -1e10
    feeds = {"x": normal(4, 37), "mask": mask}
    assert_close(compiled(model, opt_level=level)(feeds), reference(model)(feeds))


@every_level
def test_functions_stay_in_their_range_and_reach_its_ends(level):
    model = parse("""g (float[n] x) => (c, s, e, t, p) {
        c = Cos(x)  s = Sin(x)  e = Erf(x)  t = Tanh(x)  p = Sigmoid(x)
    }""")
    near = np.linspace(-1e-3, 1e-3, 2001)
    x = f32([*(np.arange(-8, 9)[:, None] * np.pi / 2 + near).flat, *np.linspace(-99, 99, 99_001)])
    run = compiled(model, opt_level=level)
    assert [abs(y).max() for y in run({"x": x})] == [1] * 5
    cos, sin, *_ = run({"x": f32(np.arange(5) * np.pi / 2)})
    assert [cos[::2].tolist(), sin[1::2].tolist()] == [[1, -1, 1], [1, -1]]


def test_powers_and_logarithms_are_exact_where_float32_can_be():
    model = parse(
        "g (float[n] x, float[n] y) => (float[n] p, float[n] l) { p = Pow(x, y) l = Log(x) }"
    )
    run = compiled(model)
    x, y = f32([pair for pair in product(range(1, 99), range(25)) if pow(*pair) < 2**24]).T.copy()
    powers, _ = run({"x": x, "y": y})
    np.testing.assert_array_equal(powers, x.astype(float) ** y)
    np.testing.assert_array_equal(run({"x": x * x, "y": np.full_like(x, 0.5)})[0], x)
    twos = f32(2.0 ** np.arange(-140, 128))
    np.testing.assert_array_equal(run({"x": twos, "y": twos})[1], f32(np.log(twos.astype(float))))


@every_level
@pytest.mark.parametrize(
    ("graph", "shape"),
    [
        ("(float[8,k] x) => (float[8,8] y) { t = Transpose(x) y = MatMul(x, t) }", (8, 1 << 20)),
        ("(float[k,128] x) => (y) { r = Slice(x, zero, one, one) "
         "t = Transpose(r) y = MatMul(t, x) }", (1 << 17, 128)),
        ("(float[4,c,h,h] x) => (float[4,4,1,1] y) { y = Conv(x, x) }", (4, 256, 64, 64)),
        ("(float[1,1,900,900] x) => (float[1,1,1,1] y) { y = Conv(x, x) }", (1, 1, 900, 900)),
    ],
    ids=["gram", "one row", "convolution", "one filter"],
)  # fmt: skip
def test_a_long_product_stays_accurate(graph, shape, level):
    run = compiled(parse(f"g {graph}", zero=[0], one=[1]), opt_level=level)
    (y,) = run({"x": np.full(shape, 0.7, f32)})
    depth = np.prod(shape) // y.shape[1]
    np.testing.assert_allclose(y, depth * float(f32(0.7)) ** 2, rtol=5e-5)


@pytest.mark.parametrize(
    "observer",
    [
        "y = Floor(z)",
        "whole = Cast<to = 6>(z) y = Cast<to = 1>(whole)",
        "whole = Ceil(z) same = Equal(z, whole) y = Cast<to = 1>(same)",
        "y = Loop(trips, , z) <body = b (int64 i, bool go, float[n,8] v) => (bool go, float[n,8] u) { u = Floor(v) }>",  # noqa: E501
    ],
)
@pytest.mark.parametrize("steps", ["z = Div(sum, three)", "a = Mul(sum, tenth) z = Mul(a, ten)"])
def test_no_scale_is_folded_where_the_model_can_see_it(observer, steps):
    rng = np.random.default_rng(0)
    model = parse(
        f"""g (float[n,30] x, int64 trips) => (float[n,8] y) {{
            count = MatMul(x, w)  sum = Add(count, b)  {steps}  {observer}
        }}""",
        w=f32(rng.integers(0, 3, (30, 8))),
        b=f32(rng.integers(0, 9, 8)),
        three=f32(3),
        tenth=np.linspace(0.1, 0.8, 8, dtype=f32),
        ten=f32(10),
    )
    feeds = {"x": f32(rng.integers(0, 2, (200, 30))), "trips": np.array(1)}
    assert_close(interpreted(model, opt_level=3)(feeds), reference(model)(feeds), 0, 0)


@pytest.mark.parametrize("scale", [6, 14, 22, 82])
def test_a_quantised_sum_on_a_tie_rounds_to_even(scale):
    rng = np.random.default_rng(0)
    w, x = (rng.integers(-9, 10, shape, np.int8) for shape in ((30, 8), (2000, 30)))
    model = parse(
        """g (int8[n,30] x) => (int8[n,8] y) {
            a = DequantizeLinear(x, one)  b = DequantizeLinear(w, one)  sum = MatMul(a, b)
            y = QuantizeLinear(sum, scale, zero)
        }""",
        w=w,
        one=f32(1),
        scale=f32(scale),
        zero=np.int8(0),
    )
    expected = np.rint(x.astype(int) @ w / scale).clip(-128, 127).astype(np.int8)
    assert_close(interpreted(model, opt_level=3)({"x": x}), [expected])


@every_level
@pytest.mark.parametrize(("name", "dtype"), [("float", "f4"), ("float16", "f2"), ("double", "f8")])
def test_an_exported_atan2_means_what_it_does_in_pytorch(name, dtype, level):
    model = parse(
        f"g ({name}[a,b] y, {name}[c,d] x) => ({name}[?,?] phase) {{ {ATAN2} }}",
        zero=np.zeros((), dtype),
        pi=np.array(f32(np.pi), dtype),
    )
    values = np.array([0, -0.0, 1, -1, 0.3, -7, np.inf, -np.inf, np.nan], dtype)
    y, x = (side.copy() for side in np.meshgrid(values, values))
    run = compiled(model, opt_level=level)
    for feeds in ({"y": y, "x": x}, {"y": y[:1], "x": x[:, :1]}):
        assert_close(run(feeds), [np.arctan2(y, x)], rtol=2 * np.finfo(dtype).eps, atol=0)


def test_a_real_negative_bin_has_the_phase_plus_pi():
    model = parse(
        f"""g (float[n,20,1] signal) => (float[n,11] phase) {{
            spectrum = DFT<onesided = 1>(signal)
            x = Gather<axis = 2>(spectrum, first)
            y = Gather<axis = 2>(spectrum, second)
            {ATAN2}
        }}""",
        opset=17,
        first=0,
        second=1,
        zero=f32(0),
        pi=f32(np.pi),
    )
    signal = normal(40, 20, 1)
    expected = np.angle(np.fft.rfft(signal[..., 0].astype(np.float64)) + 0j)
    assert (expected[:, [0, -1]] == np.pi).any(axis=0).all()
    assert_close(compiled(model)({"signal": signal}), [f32(expected)], atol=1e-4)


@pytest.mark.parametrize(("name", "dtype"), [("int32", "i4"), ("int64", "i8")])
@pytest.mark.parametrize(("kind", "exponents"), [("int64", "i8"), ("float", "f4")])
def test_powers_of_integers_are_exact(name, dtype, kind, exponents):
    run = compiled(parse(f"g ({name}[n] x, {kind}[n] e) => ({name}[n] y) {{ y = Pow(x, e) }}"))
    bases = [*range(-12, 13), 46337, -2_000_000_011, 123_456_789]
    pairs = [(x, e) for x, e in product(bases, range(-3, 70)) if x or e >= 0]
    pairs = [(x, e) for x, e in pairs if abs(Fraction(x) ** e) <= np.iinfo(dtype).max]
    x, e = zip(*pairs)
    (y,) = run({"x": np.array(x, dtype), "e": np.array(e, exponents)})
    assert y.tolist() == [int(Fraction(x) ** e) for x, e in pairs]


@pytest.mark.parametrize("name", ["int32", "uint32", "int64", "uint64"])
def test_a_mean_of_integers_is_exact(name):
    graph = f"g ({name}[n,k] x) => ({name}[n] y) {{ y = ReduceMean<keepdims = 0>(x, one) }}"
    run, rng, limits = compiled(parse(graph, one=[1])), np.random.default_rng(0), np.iinfo(name)
    for count, (low, high) in product(
        (0, 1, 2, 7), [(limits.min, limits.max), (max(limits.min, -9), 9)]
    ):
        x = rng.integers(low, high, (200, count), name)
        means = [int(Fraction(sum(row), count or 1)) for row in x.tolist()]
        assert run({"x": x})[0].tolist() == means


HALF = Fraction(1, 2)
COORDINATES = {
    "half_pixel": lambda i, a, b: (i + HALF) * a / b - HALF,
    "pytorch_half_pixel": lambda i, a, b: (i + HALF) * a / b - HALF if b > 1 else 0,
    "asymmetric": lambda i, a, b: Fraction(i * a, b),
    "align_corners": lambda i, a, b: Fraction(i * (a - 1), max(b - 1, 1)),
}
ROUNDINGS = {
    "floor": lambda x: x // 1,
    "ceil": lambda x: -(-x // 1),
    "round_prefer_floor": lambda x: -((HALF - x) // 1),
    "round_prefer_ceil": lambda x: (x + HALF) // 1,
}


def nearest(transformation, rounding, given):
    operands = ", , sizes" if "sizes" in given else ", scales"
    return parse(f"""g (float[w] x, {given}) => (float[?] y) {{
        y = Resize<coordinate_transformation_mode = "{transformation}",
                   nearest_mode = "{rounding}">(x, {operands})
    }}""")


@pytest.mark.parametrize(("transformation", "rounding"), list(product(COORDINATES, ROUNDINGS)))
def test_nearest_resize_to_a_size_finds_its_pixel_exactly(transformation, rounding):
    run = interpreted(nearest(transformation, rounding, "int64[1] sizes"), opt_level=3)
    for a, b in [
        (14, 19),
        (20, 26),
        (5, 1),
        (1, 4),
        *np.random.default_rng(0).integers(2, 65, (40, 2)).tolist(),
    ]:
        places = [ROUNDINGS[rounding](COORDINATES[transformation](i, a, b)) for i in range(b)]
        (y,) = run({"x": np.arange(a, dtype=f32), "sizes": np.array([b])})
        assert y.tolist() == np.clip(places, 0, a - 1).tolist()


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_nearest_resize_by_a_scale_breaks_ties_as_onnx_runtime_does(rounding):
    model = nearest("half_pixel", rounding, "float[1] scales")
    run, expected = compiled(model), reference(model)
    for size, twentieths in product(range(21, 64, 3), range(2, 64)):
        feeds = {"x": np.arange(size, dtype=f32), "scales": f32([twentieths / 20])}
        assert_close(run(feeds), expected(feeds), 0, 0)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resize_keeps_nan_within_its_own_channel(mode):
    model = parse(f"""g (float[2,3,4,4] x, float[4] scales) => (float[2,3,?,?] y) {{
        y = Resize<mode = "{mode}">(x, , scales)
    }}""")
    x = normal(2, 3, 4, 4)
    x[1, 1] = np.nan
    feeds = {"x": x, "scales": f32([1, 1, 2, 2])}
    assert_close(interpreted(model, opt_level=3)(feeds), reference(model)(feeds))

"""What a window reads at the edges of its input, and what it must leave alone."""

import numpy as np
import pytest

from .model_runs import assert_close, compiled, interpreted, normal, parse, reference

ENGINES = [interpreted, pytest.param(compiled, marks=pytest.mark.long)]


def declared(shape, free):
    return ",".join("?" if free else str(size) for size in shape)


def with_holes(x, rng):
    x.flat[[0, x.size - 1, rng.integers(x.size)]] = np.nan
    return x


def transposed_convolution(seed):
    rng = np.random.default_rng(seed)
    rank, group = rng.integers(1, 3, 2)
    kernel, strides, dilations = (rng.integers(1, most, rank) for most in (5, 5, 4))
    x = with_holes(normal(1, 2 * group, *rng.integers(6, 9, rank), seed=seed), rng)
    filters = rng.choice([3, 16])
    w, bias = normal(2 * group, filters, *kernel, seed=seed), normal(filters * group, seed=seed)
    fed = seed % 4 == 3
    model = parse(
        f"""g (float[{declared(x.shape, seed % 2)}] x
               {f", float[{declared(w.shape, True)}] w" * fed}) => (float[] y) {{
            y = ConvTranspose<
                group = {group}, strides = {strides.tolist()}, dilations = {dilations.tolist()},
                pads = {rng.integers(0, 3, 2 * rank).tolist()},
                output_padding = {rng.integers(0, strides).tolist()}
            >(x, w{", bias" * (seed % 3 > 0)})
        }}""",
        bias=bias,
        **({} if fed else {"w": w}),
    )
    return model, {"x": x} | ({"w": w} if fed else {})


@pytest.mark.parametrize(
    ("engine", "seeds"),
    [(interpreted, range(24)), pytest.param(compiled, range(24, 28), marks=pytest.mark.long)],
)
def test_a_transposed_convolution_spreads_nan_only_through_its_taps(engine, seeds):
    for seed in seeds:
        model, feeds = transposed_convolution(seed)
        run, expected = engine(model), reference(model)
        for given in (feeds, feeds | {"x": np.nan_to_num(feeds["x"])}):
            assert_close(run(given), expected(given))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_sample_outside_the_image_reads_no_pixel(engine, mode):
    rng = np.random.default_rng(0)
    model = parse(
        f"""g (float[1,2,8,8] x, float[1,n,9,2] grid) => (float[1,2,n,9] y) {{
            y = GridSample<mode = "{mode}">(x, grid)
        }}"""
    )
    feeds = {"x": with_holes(normal(1, 2, 8, 8), rng), "grid": 2 * normal(1, 9, 9, 2)}
    assert_close(engine(model)(feeds), reference(model)(feeds))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_deformed_tap_outside_the_image_reads_no_pixel(engine):
    model = parse(
        """g (float[1,2,6,6] x, float[1,8,5,5] offset) => (float[1,3,5,5] y) {
            y = DeformConv(x, w, offset)
        }""",
        w=normal(3, 2, 2, 2),
    )
    x = with_holes(normal(1, 2, 6, 6), np.random.default_rng(0))
    feeds = {"x": x, "offset": 4 * normal(1, 8, 5, 5)}
    # ONNX Runtime reads the first pixel for such taps, so it is given no NaN.
    low, high = (reference(model)(feeds | {"x": np.nan_to_num(x, nan=n)})[0] for n in (0, 1e9))
    assert_close(engine(model)(feeds), [np.where(low == high, low, np.nan)])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_a_region_outside_the_image_is_zero(engine, mode):
    model = parse(
        f"""g (float[1,2,4,4] x, float[2,4] rois) => (float[2,2,1,1] y) {{
            y = RoiAlign<mode = "{mode}">(x, rois, images)
        }}""",
        images=np.zeros(2, np.int64),
    )
    rois = np.float32([[-9, -9, -5, -5], [7, 1, 9, 3]])
    feeds = {"x": np.full((1, 2, 4, 4), np.nan, np.float32), "rois": rois}
    assert_close(engine(model)(feeds), [np.zeros((2, 2, 1, 1), np.float32)])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("pool", "opset"),
    [
        ("MaxPool<", 19),
        ("LpPool<", 19),
        ("AveragePool<dilations = [1, 2],", 19),
        ("AveragePool<pads = [1, 0, 0, 0],", 19),
        ("AveragePool<pads = [1, 0, 0, 0], count_include_pad = 1,", 19),
        ("AveragePool<pads = [1, 0, 0, 0], count_include_pad = 1,", 18),
    ],
)
def test_a_pool_of_a_small_input_counts_its_steps_toward_zero(engine, pool, opset):
    model = parse(
        f"""g (float[1,2,h,w] x) => (float[1,2,?,?] y) {{
            y = {pool} kernel_shape = [5, 2], strides = [3, 2]>(x)
        }}""",
        opset,
    )
    run, expected = engine(model), reference(model)
    for height, width in [(1, 4), (2, 2), (3, 1), (4, 2), (5, 3), (9, 6)]:
        feeds = {"x": normal(1, 2, height, width)}
        assert_close(run(feeds), expected(feeds))

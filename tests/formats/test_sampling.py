import numpy as np
import pytest
from formats.engines import make_model, one_node
from onnx import TensorProto, helper
from scipy import stats

from onnxkiln.frontend.operators.numeric.sampling import threefry
from onnxkiln_passes.ir import ops
from onnxkiln_passes.ir.builder import building
from onnxkiln_passes.ir.dtypes import U32
from onnxkiln_passes.ir.graph import Function

ZEROS = np.zeros((100, 200), np.float32)


def test_the_generator_gives_the_known_answer_of_random123():
    with building(Function()):
        zero = ops.constant(0, U32)
        assert [int(x.data) for x in threefry([zero, zero], zero, zero)] == [0x9D1C5EC6, 0x8BD50731]


@pytest.mark.parametrize("dtype", [TensorProto.FLOAT, TensorProto.DOUBLE])
@pytest.mark.parametrize(
    ("op_type", "attrs", "distribution"),
    [
        ("RandomUniformLike", {"low": -1.0, "high": 3.0}, stats.uniform(-1, 4)),
        ("RandomNormalLike", {"mean": 2.0, "scale": 0.5}, stats.norm(2, 0.5)),
    ],
)
def test_samples_follow_their_distribution(engine, op_type, attrs, distribution, dtype):
    model, feeds = one_node(op_type, ZEROS, seed=1.0, dtype=dtype, free=[0], **attrs)
    (y,) = engine(model)(feeds)
    assert (y.shape, y.dtype) == (ZEROS.shape, helper.tensor_dtype_to_np_dtype(dtype))
    assert stats.kstest(y.ravel(), distribution.cdf).pvalue > 0.001
    assert abs(np.corrcoef(y.ravel()[1:], y.ravel()[:-1])[0, 1]) < 0.03


def test_runs_differ_and_a_seed_repeats_their_sequence(engine):
    def two_runs(**seed):
        run = engine(one_node("RandomNormal", shape=[8], **seed)[0])
        return [run({})[0].tolist() for _ in range(2)]

    first, second = two_runs(seed=5.0)
    assert first != second
    assert two_runs(seed=5.0) == [first, second] != two_runs(seed=6.0)
    assert two_runs() != two_runs()


def test_identical_nodes_draw_apart(engine):
    nodes = [helper.make_node("RandomUniform", [], [name], shape=[8]) for name in "ab"]
    a, b = engine(make_model(nodes, {}, {}, "ab"))({})
    assert a.tolist() != b.tolist()


def test_bernoulli_and_multinomial_frequencies(engine):
    chances = np.float32([0, 0.2, 0.8, 1])
    model, feeds = one_node("Bernoulli", np.tile(chances, (5000, 1)), seed=1.0)
    means = engine(model)(feeds)[0].mean(0)
    np.testing.assert_allclose(means, chances, rtol=0.1)
    logits = np.float32([[-np.inf, np.log(0.2), np.log(0.8), -np.inf]]) + 500
    model, feeds = one_node("Multinomial", logits, seed=1.0, sample_size=5000)
    counts = np.bincount(engine(model)(feeds)[0][0], minlength=4)
    np.testing.assert_allclose(counts / 5000, [0, 0.2, 0.8, 0], rtol=0.1)


def test_dropout_drops_only_in_training(engine):
    inputs = ZEROS + 3, np.array(0.25, np.float32), np.array(True)
    model, feeds = one_node("Dropout", *inputs, fed=(0, 2), outputs=2, seed=1)
    run = engine(model)
    y, mask = run(feeds)
    assert mask.mean() == pytest.approx(0.75, abs=0.02)
    np.testing.assert_allclose(y, mask * 4, rtol=1e-6)
    y, mask = run(feeds | {"x2": np.array(False)})
    assert mask.all() and (y == 3).all()

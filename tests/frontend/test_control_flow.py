"""Branches, loops, sequences, functions, and sizes that are not what the model says."""

import numpy as np
import onnx
import pytest

from onnxkiln.frontend import import_model
from onnxkiln_passes.ir import control
from onnxkiln_passes.ir.errors import IRError
from onnxkiln_runtime import OnnxKilnError

from .model_runs import assert_close, compiled, interpreted, normal, parse, reference


@pytest.fixture(params=[interpreted, pytest.param(compiled, marks=pytest.mark.long)])
def agree(request):
    def check(model, *feeds):
        ours, theirs = request.param(model), reference(model)
        for feed in feeds:
            feed = {name: x if isinstance(x, list) else np.asarray(x) for name, x in feed.items()}
            assert_close(ours(feed), theirs(feed))

    return check


def test_sizes_with_one_name_may_differ(agree):
    model = parse("g (float[n,m] a, float[n,m] b) => (float[n,m] y) { y = Mul(a, b) }")
    shapes = [((3, 4), (3, 4)), ((1, 4), (3, 1)), ((3, 4), (1, 1)), ((0, 4), (1, 4))]
    agree(model, *({"a": normal(*a), "b": normal(*b, seed=1)} for a, b in shapes))


def test_sizes_that_clash_are_an_error():
    run = compiled(parse("g (float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }"))
    with pytest.raises(OnnxKilnError, match="2 and 3 do not broadcast"):
        run({"a": normal(2), "b": normal(3)})


def test_a_model_that_its_names_would_break_still_runs(agree):
    model = parse("""g (float[n] a, float[n] b) => (float[?] y) {
        longer = Concat<axis = 0>(a, one)
        pair = Shape(b)
        y = Reshape(longer, pair)
    }""", one=normal(1))  # fmt: skip
    agree(model, {"a": normal(3), "b": normal(4)})


def test_a_model_that_assumes_nothing_is_built_once():
    model = parse("g (float[n,4] x) => (float[n,4] y) { r = Relu(x) y = Add(x, r) }")
    assert control.IF not in [node.op for node in import_model(model).function.body.nodes]


def test_shape_arithmetic_stays_symbolic():
    model = parse(
        """g (float[b,s,12] x) => (float[?,?,?,?] y) {
            lead = Shape<end = 2>(x)
            target = Concat<axis = 0>(lead, heads)
            split = Reshape(x, target)
            y = Slice(split, zero, last, one)
        }""",
        heads=[3, -1], zero=[0], one=[1], last=[2**63 - 1],
    )  # fmt: skip
    body = import_model(model).function.body
    assert body.results[0].shape == (*body.params[0].shape[:2], 3, 4)
    assert [node.op.name for node in body.nodes] == ["reshape"]


@pytest.mark.parametrize(
    ("formula", "stays_symbolic"),
    [
        ("f = Mul(size, half)", True),
        ("q = Div(size, three) c = Ceil(q) f = Mul(c, three)", True),
        ("d = Sub(size, three) q = Div(d, half) s = Add(q, three) f = Add(s, three)", True),
        ("f = Mul(size, inexact)", False),
        ("q = Div(size, three) f = Mul(q, three)", False),
    ],
)
def test_exact_float_arithmetic_on_sizes_stays_symbolic(agree, formula, stays_symbolic):
    nodes = f"s0 = Shape(x) size = Cast<to = 1>(s0) {formula} n = Cast<to = 7>(f)"
    numbers = {"half": np.float32(0.5), "three": np.float32(3), "inexact": np.float32(0.7)}
    model = parse(f"g (float[k] x) => (y) {{ {nodes} y = ConstantOfShape(n) }}", **numbers)
    built = [node.op for node in import_model(model).function.body.nodes]
    assert (control.BIND_DIM not in built) == stays_symbolic
    agree(model, *({"x": normal(k)} for k in range(31)))


def test_one_size_from_data_leaves_the_others_known(agree):
    model = parse(
        """g (float[1,8] x, int64[1] n) => (y) {
            target = Concat<axis = 0>(n, keep)
            kept = Equal(target, keep)
            shape = Where(kept, one, target)
            a = Expand(x, shape)
            b = ConstantOfShape(shape)
            y = Add(a, b)
        }""",
        keep=[-1],
        one=[1],
    )
    body = import_model(model).function.body
    assert body.results[0].shape[1] == 8
    assert [node.op for node in body.nodes].count(control.BIND_DIM) == 2  # Read, then checked.
    agree(model, {"x": normal(1, 8), "n": np.array([3])})


_SQUEEZED_IF_ONE = """
    width = Shape<start = 2>(x)
    narrow = Equal(width, one)
    z = If(narrow) <
        then_branch = a () => (s) { s = Squeeze(x, two) },
        else_branch = b () => (t) { t = Identity(x) }
    >
"""


def test_branches_may_differ_in_rank(agree):
    graph = "g (float[2,3,n] x) => (float[?] y) {" + _SQUEEZED_IF_ONE + "y = Shape(z) }"
    model = parse(graph.replace("float[?] y", "y"), one=[1], two=[2])
    agree(model, {"x": normal(2, 3, 1)}, {"x": normal(2, 3, 4)})


def test_an_output_may_differ_in_rank(agree):
    graph = "g (float[2,3,n] x) => (y, x2) {" + _SQUEEZED_IF_ONE + "y = Relu(z) x2 = Neg(x) }"
    agree(parse(graph, one=[1], two=[2]), {"x": normal(2, 3, 1)}, {"x": normal(2, 3, 4)})


def test_a_rank_may_leave_a_nested_branch(agree):
    model = parse(
        """g (float[2,3,n] x, bool c) => (y) {
            w = If(c) <
                then_branch = p () => (z) {"""
        + _SQUEEZED_IF_ONE
        + """},
                else_branch = q () => (u) { u = Neg(x) }
            >
            y = Flatten(w)
        }""",
        one=[1],
        two=[2],
    )
    agree(model, *({"x": normal(2, 3, n), "c": c} for n in (1, 4) for c in (True, False)))


def test_a_branch_that_cannot_work_fails_only_when_taken():
    graph = "g (float[2,3,n] x) => (y) {" + _SQUEEZED_IF_ONE + "y = Transpose<perm = [1, 0]>(z) }"
    run, x = compiled(parse(graph, one=[1], two=[2])), normal(2, 3, 1)
    assert_close(run({"x": x}), [x[..., 0].T])
    with pytest.raises(OnnxKilnError, match="Transpose"):
        run({"x": normal(2, 3, 2)})


def test_a_loop_may_grow_a_value_and_stop_early(agree):
    model = parse(
        """g (float[n] x, int64 most, bool go) => (all, sums) {
            all, sums = Loop(most, go, x) <
                body = b (int64 i, bool c, float[?] seen) => (bool again, more, float sum) {
                    more = Concat<axis = 0>(seen, x)
                    sum = ReduceL1<keepdims = 0>(more)
                    again = Less(sum, limit)
                }
            >
        }""",
        limit=np.float32(9),
    )
    runs = [(2, True), (50, True), (0, True), (3, False)]
    agree(model, *({"x": normal(3), "most": most, "go": go} for most, go in runs))


@pytest.mark.parametrize("joined", ["axis = 0", "axis = 1", "axis = -1", "axis = 1, new_axis = 1"])
def test_a_loop_may_build_a_sequence(agree, joined):
    axis = int(joined.split(",")[0].split()[-1])
    model = parse(
        """g (float[3,4,5] x, int64 n) => (y, parts, last) {
            empty = SequenceEmpty()
            parts = Loop(n, yes, empty) <
                body = b (int64 i, bool c, before) => (bool again, after) {
                    again = Identity(c)
                    steps = Mul(i, growth)
                    end = Add(steps, one)
                    part = Slice(x, zero, end, axis)
                    after = SequenceInsert(before, part, front)
                }
            >
            y = ConcatFromSequence<JOINED>(parts)
            rest = SequenceErase(parts, front)
            last = SequenceLength(rest)
        }""".replace("JOINED", joined),
        yes=True, one=[1], zero=[0], axis=[axis], front=0, growth=int("new" not in joined),
    )  # fmt: skip
    agree(model, {"x": normal(3, 4, 5), "n": 1}, {"x": normal(3, 4, 5), "n": 3})


@pytest.mark.parametrize("split", ["", ", two", ", lengths"])
def test_a_free_size_may_be_split_into_a_sequence(agree, split):
    model = parse(
        """g (float[2,n] x, int64[k] lengths, int64 at) => (parts, one) {
            parts = SplitToSequence<axis = 1, keepdims = 0>(xSPLIT)
            one = SequenceAt(parts, at)
        }""".replace("SPLIT", split).replace(", keepdims = 0" if split else "?", ""),
        two=2,
    )
    agree(model, *({"x": normal(2, 5), "lengths": np.array([1, 4]), "at": at} for at in (1, -2)))


def test_the_items_of_a_split_keep_their_known_sizes(agree):
    """As PyTorch exports `repeat_interleave`, where an item is one of a shape's sizes."""
    model = parse(
        """g (float[n,3] x, int64[n] repeats, int64 at) => (y) {
            count = Shape(repeats)
            ones = ConstantOfShape<value = int64[1] {1}>(count)
            rows = SplitToSequence(x, ones)
            each = SplitToSequence(repeats, ones)
            row = SequenceAt(rows, at)
            times = SequenceAt(each, at)
            shape = Concat<axis = 0>(times, width)
            y = Expand(row, shape)
        }""",
        width=[3],
    )
    assert import_model(model).outputs[0].shape == [None, 3]
    agree(model, *({"x": normal(3, 3), "repeats": np.array([2, 1, 4]), "at": k} for k in (0, -1)))


BAG = """g (float[n,3] x, int64[m] offsets, int64[1] i) => (y) {
    j = Add(i, one)
    k = Add(j, one)
    start = Slice(offsets, i, j)
    end = Slice(offsets, j, k)
    y = Slice(x, start, end)
}"""


def test_a_bound_may_be_a_slice_of_one_number(agree):
    """As PyTorch exports an `EmbeddingBag`."""
    model, feeds = parse(BAG, one=[1]), {"x": normal(5, 3), "offsets": np.array([0, 2, 2, 5])}
    agree(model, *(feeds | {"i": np.array([k])} for k in range(3)))
    with pytest.raises(IRError, match="length of a list is 0 but must be 1"):
        interpreted(model)(feeds | {"i": np.array([3])})


def test_an_input_that_is_too_short_is_reported_with_its_node():
    run = compiled(
        parse("g (float[1,1,n] x) => (y) { y = Conv(x, w) }", w=normal(1, 1, 9)), opt_level=0
    )
    with pytest.raises(OnnxKilnError, match="Conv node 'y': the input is too small"):
        run({"x": normal(1, 1, 2)})


def test_a_position_outside_a_sequence_is_an_error():
    run = compiled(parse("g (seq(float[?]) s, int64 at) => (y) { y = SequenceAt(s, at) }"))
    with pytest.raises(OnnxKilnError, match="position 2 is out of range"):
        run({"s": [normal(2), normal(3)], "at": np.array(2)})


def test_scan_follows_its_axes_and_directions(agree):
    model = parse("""g (float[2] start, float[2,n] x, float[n,2] w) => (last, all) {
        last, all = Scan<num_scan_inputs = 2, scan_input_axes = [1, 0], scan_output_axes = [-1],
            scan_input_directions = [1, 0], scan_output_directions = [1],
            body = b (float[2] s, float[2] a, float[2] c) => (float[2] t, float[2] u) {
                m = Mul(s, a)
                t = Add(m, c)
                u = Neg(t)
            }>(start, x, w)
    }""")
    agree(model, {"start": normal(2), "x": normal(2, 4), "w": normal(4, 2)})


def test_scan_8_has_a_length_for_each_row(agree):
    model = parse(
        """g (int64[2] lengths, float[2,3] start, float[2,4,3] x) => (last, all) {
            last, all = Scan<num_scan_inputs = 1, directions = [1],
                body = b (float[3] s, float[3] a) => (float[3] t, float[3] u) {
                    t = Sub(a, s)
                    u = Neg(t)
                }>(lengths, start, x)
        }""",
        opset=8,
    )
    agree(model, {"lengths": np.array([4, 2]), "start": normal(2, 3), "x": normal(2, 4, 3)})


def test_local_functions_nest_and_pass_attributes(agree):
    model = parse(
        """g (float[n] x) => (float[n] y, float[n] z) {
        y = local.Twice<slope = 0.5>(x)
        z = local.Twice(x)
    }
    <domain: "local", opset_import: ["": 21, "local": 1]>
    Twice <slope: float = 0.25> (a) => (c) { b = local.Leak<rate = @slope>(a) c = local.Leak(b) }
    <domain: "local", opset_import: ["": 21]>
    Leak <rate> (a) => (b) { b = LeakyRelu<alpha: float = @rate>(a) }
    """.replace("rate = @", "rate: float = @")
    )
    agree(model, {"x": normal(9)})


@pytest.mark.parametrize("length", [7, 512, 1018, 1021])
@pytest.mark.parametrize("free", [False, True])
def test_long_fourier_transforms_match_numpy(length, free):
    x = normal(2, length, 2)
    model = parse(f"g (float[2,{'n' if free else length},2] x) => (y) {{ y = DFT(x) }}")
    expected = np.fft.fft(x[..., 0] + 1j * x[..., 1].astype(float))
    (y,) = interpreted(model)({"x": x})
    np.testing.assert_allclose(y[..., 0] + 1j * y[..., 1], expected, atol=1e-3)


def test_the_backend_runs_models_and_nodes():
    from onnxkiln import backend

    x = normal(2, 3)
    prepared = backend.prepare(parse("g (float[2,3] x) => (float[2,3] y) { y = Abs(x) }"))
    assert_close([prepared.run([x])[0], prepared.run({"x": x})["y"]], [abs(x)] * 2)
    assert_close(backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [x]), [-x])
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA:0")

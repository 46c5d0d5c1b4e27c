"""Ranks, and lengths of lists and sequences, that only a run decides."""

import itertools

import numpy as np
import pytest

from onnxkiln.frontend import import_model
from onnxkiln_passes.ir import control
from onnxkiln_passes.ir.errors import IRError
from onnxkiln_passes.manager import run_passes
from onnxkiln_passes.planning.memory import plan_memory

from .model_runs import assert_close, compiled, interpreted, normal, parse, reference
from .rank_programs import draw

X = normal(2, 3, 4)


def ints(*values):
    return np.array(values, np.int64)


def nodes_of(function):
    return [node for block in function.body.blocks() for node in block.nodes]


def assert_agrees(run, model, feeds):
    theirs = reference(model)
    for feed in feeds:
        assert_close(run(feed), theirs(feed))


@pytest.mark.parametrize("seed", range(24))
def test_random_programs_agree_with_onnx_runtime(seed):
    model, feeds = draw(seed, depth=1)
    assert_agrees(interpreted(model, opt_level=seed % 4), model, feeds)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(30, 42))
def test_compiled_random_programs_agree_with_onnx_runtime(seed):
    model, feeds = draw(seed, depth=1)
    options = {"opt_level": seed % 4, "parallel": seed % 3 == 0, "mem_pattern": seed % 5 != 0}
    assert_agrees(compiled(model, **options), model, feeds)


LISTS = {
    "y = Reshape(x, p)": [[24], [0, -1], [4, 1, 3, 2]],
    "y = Expand(x, p)": [[], [4], [5, 1, 1, 1]],
    "y = ConstantOfShape(p)": [[], [2], [1, 2, 0]],
    "y = Tile(x, p)": [[1, 2, 3]],
    "y = Unsqueeze(x, p)": [[0], [-1, 1]],
    "u = Reshape(x, ones) y = Squeeze(u, p)": [[0], [2, 0]],
    "y = Slice(x, p, three)": [[1, 0, 2]],
    "e = Add(p, p) y = Slice(x, p, e)": [[1], [1, 2], [1, 1, 2]],
    "e = Add(p, p) y = Slice(x, p, e, p, p)": [[1], [2, 1]],
    "y, z = Split<axis = 1>(x, p)": [[1, 2], [3, 0]],
    'y = Resize(x, "", "", p)': [[2, 6, 2]],
    'a = Sub(p, p) b = Concat<axis = 0>(a, p) y = Pad(x, b, "", p)': [[1], [2, 1]],
    "y = ReduceMax<keepdims = 0>(x, p)": [[], [1], [0, 2], [0, 1, 2]],
    "y = GatherND(x, p)": [[1], [1, 2], [1, 2, 3]],
    "y, z = TopK(x, p)": [[2]],
    "r = Reshape(x, p) y = MatMul(r, w)": [[6, 4], [2, 1, 3, 4]],
}


@pytest.mark.parametrize("nodes", LISTS)
def test_a_list_may_have_a_free_length(nodes):
    constants = {"ones": [1, 6, 1, 4], "three": [2, 2, 4], "w": normal(4, 2)}

    def model(length):
        return parse(f"g (float[2,3,4] x, int64[{length}] p) => (y) {{ {nodes} }}", **constants)

    run = interpreted(model("k"))
    for p in LISTS[nodes]:
        assert_agrees(run, model(len(p)), [{"x": X, "p": ints(*p)}])


@pytest.mark.parametrize(
    ("nodes", "length", "message"),
    [
        ("y = Reshape(x, p)", 9, "the length of a list is 9, but must be from 0 to 8"),
        ("y = Tile(x, p)", 2, "there are 2 repeats for 3 axes"),
    ],
)
def test_a_list_of_the_wrong_length_is_an_error(nodes, length, message):
    run = interpreted(parse(f"g (float[2,3,4] x, int64[k] p) => (y) {{ {nodes} }}"))
    with pytest.raises(IRError, match=message):
        run({"x": X, "p": np.ones(length, np.int64)})


def test_a_slice_of_one_number_needs_no_branch():
    model = parse(
        """g (float[n,3] x, int64[m] offsets, int64[1] i) => (y) {
            j = Add(i, one)
            start = Slice(offsets, i, j)
            y = Slice(x, start, start)
        }""",
        one=[1],
    )
    assert control.IF not in [node.op for node in nodes_of(import_model(model).function)]


@pytest.mark.parametrize(
    "shapes",
    [
        [(1, 0, 4), (3, 2, 4), (3, 1, 4)],
        [(3, 2, 4), (0, 0, 0), (3, 1, 4)],
        [(3, 0, 1), (5, 0, 2), (2, 1, 4)],
        [(3, 0, 1), (5, 0, 2), (2, 0, 4)],
        [(2, 1, 4), (2, 2, 4), (2, 3, 4)],
    ],
)
def test_concat_ignores_the_other_sizes_of_empty_parts(shapes):
    model = parse(
        "g (float[?,?,?] a, float[?,?,?] b, float[?,?,?] c) => (y) { y = Concat<axis=1>(a, b, c) }"
    )
    feed = {name: normal(*shape) for name, shape in zip("abc", shapes)}
    assert_agrees(interpreted(model, opt_level=3), model, [feed])


def test_concat_still_checks_the_parts_that_are_not_empty():
    model = parse("g (float[?,?] a, float[?,?] b) => (y) { y = Concat<axis = 1>(a, b) }")
    with pytest.raises(IRError, match="a part's size is 3 but must be 2"):
        interpreted(model)({"a": normal(2, 1), "b": normal(3, 1)})


@pytest.mark.parametrize(
    ("start", "step"),
    [
        (np.float32(1), "more = Add(so_far, x)"),
        (normal(0, 0), "more = Concat<axis = 0>(so_far, x)"),
        (normal(2), "more = Unsqueeze(so_far, zero)"),
        (normal(1, 1, 1, 2), "more = Squeeze(so_far, zero)"),
    ],
)
def test_a_loop_may_change_the_rank_of_what_it_carries(start, step):
    model = parse(
        """g (float[n,2] x, int64 trips) => (y) {
            y = Loop(trips, yes, start) <
                body = b (int64 i, bool c, float[] so_far) => (bool again, float[] more) {
                    again = Identity(c)
                    STEP
                }
            >
        }""".replace("STEP", step),
        start=start, yes=True, zero=[0],
    )  # fmt: skip
    feeds = [{"x": normal(3, 2), "trips": np.array(trips)} for trips in (0, 1, 3)]
    assert_agrees(interpreted(model), model, feeds)


@pytest.mark.parametrize("arranged", ["", "scan_output_axes = [1], scan_output_directions = [1],"])
def test_scan_may_stack_a_squeezed_tensor(arranged):
    model = parse(
        """g (float[t,n,4] x) => (y) {
            y = Scan<num_scan_inputs = 1, ARRANGED
                body = b (frame) => (float[] squeezed) { squeezed = Squeeze(frame) }>(x)
        }""".replace("ARRANGED", arranged)
    )
    for x in (normal(3, 1, 4), normal(3, 2, 4)):
        stack = x.squeeze()[::-1].swapaxes(0, 1) if arranged else x.squeeze()
        assert_close(interpreted(model)({"x": x}), [stack])


STACKED = """g (float[n,m] x, int64 trips) => (y, last) {
    last, y = Loop(trips, yes, x) <
        body = b (int64 i, bool c, old) => (bool again, new, float[] squeezed) {
            again = Identity(c)
            squeezed = Squeeze(old)
            new = Transpose(old)
        }
    >
}"""


def test_a_stack_of_squeezed_tensors_may_be_empty_but_not_ragged():
    model = parse(STACKED, yes=True)
    runs = [(1, 3, 0), (1, 3, 2), (1, 1, 2), (2, 2, 3)]
    feeds = [{"x": normal(n, m), "trips": np.array(trips)} for n, m, trips in runs]
    assert_agrees(run := interpreted(model), model, feeds)
    with pytest.raises(IRError, match="changes its shape"):
        run({"x": normal(2, 3), "trips": np.array(2)})


def squeezes(count, joined):
    inputs = ", ".join(f"float[n{k},3] x{k}" for k in range(count))
    first = " ".join(f"s{k} = Squeeze(x{k})" for k in range(count))
    if joined == "chain":
        rest = "t0 = Neg(s0) " + " ".join(f"t{k} = Sub(t{k - 1}, s{k})" for k in range(1, count))
    else:
        rest = f"t{count - 1} = {joined}({', '.join(f's{k}' for k in range(count))})"
    return parse(f"g ({inputs}) => (t{count - 1}) {{ {first} {rest} }}")


@pytest.mark.parametrize("joined", ["chain", "Sum", "Concat<axis = 0>"])
def test_the_program_grows_linearly_with_the_choices_of_rank(joined):
    few, many = (len(nodes_of(import_model(squeezes(n, joined)).function)) for n in (10, 20))
    assert many < 2.6 * few
    model = squeezes(10, joined)
    rows = [[1] * 10, [2] * 10, *([] if "Concat" in joined else [[1, 1, 2, 1, 2] * 2])]
    feeds = [{f"x{k}": normal(n, 3, seed=k) for k, n in enumerate(each)} for each in rows]
    assert_agrees(interpreted(model), model, feeds)


def test_a_squeeze_may_have_many_free_sizes():
    model = parse("g (float[a,b,1,c,2,d] x) => (y) { s = Squeeze(x) y = Transpose(s) }")
    shapes = [(a, b, 1, c, 2, 1) for a, b, c in itertools.product((1, 3), repeat=3)]
    assert_agrees(interpreted(model), model, [{"x": normal(*shape)} for shape in shapes])


def test_sequence_map_takes_mixed_ranks():
    model = parse(
        """g (float[n,3] x, int64 at) => (y) {
            rows = SplitToSequence<keepdims = 0>(x)
            mixed = SequenceInsert(rows, x, at)
            y = SequenceMap<body = b (float[] a) => (float[] t) { t = Transpose(a) }>(mixed)
        }"""
    )
    feeds = [{"x": normal(2, 3), "at": np.array(at)} for at in (0, 2)]
    assert_agrees(interpreted(model), model, feeds)


APPENDS = {
    "last": "new = SequenceInsert(old, x)",
    "first": "new = SequenceInsert(old, x, first)",
    "at the counter": "new = SequenceInsert(old, x, i)",
    "after a read": "p = SequenceAt(old, first) s = Add(p, x) new = SequenceInsert(old, s)",
    "before a read": """new = SequenceInsert(old, x) p = SequenceAt(old, first)
        total = ReduceL1<keepdims = 0>(p) whole = Cast<to = 7>(total) again = Less(i, whole)""",
    "in a queue": "more = SequenceInsert(old, x) new = SequenceErase(more, first)",
    "in a branch": """odd = Greater(i, first) new = If(odd) <
        then_branch = t () => (a) { a = SequenceInsert(old, x) },
        else_branch = e () => (b) { b = Identity(old) }>""",
    "in an inner loop": """new = Loop(i, c, old) <
        body = inner (int64 j, bool d, before) => (bool more, after) {
            more = Identity(d)
            after = SequenceInsert(before, x)
        }>""",
}


def appending(how):
    graph = """g (float[n] x, int64 trips) => (y) {
        start = SequenceConstruct(x)
        all = Loop(trips, yes, start) <
            body = b (int64 i, bool c, old) => (bool again, new) { STEP }
        >
        y = ConcatFromSequence<axis = 0>(all)
    }"""
    step = APPENDS[how] + " again = Identity(c)" * ("again" not in APPENDS[how])
    return parse(graph.replace("STEP", step), yes=True, first=0)


@pytest.mark.parametrize("level", [0, 3])
@pytest.mark.parametrize("how", APPENDS)
def test_a_loop_never_copies_the_sequence_that_it_grows(how, level):
    function = import_model(appending(how)).function
    run_passes(function, level=level)
    plan = plan_memory(function)
    loop = next(node for node in function.body.nodes if node.op is control.LOOP)
    for block in loop.regions[0].blocks():
        floats = [x.dtype.is_float and x.data is None for x in block.results]
        assert all(handed for handed, big in zip(plan.handed.get(block, ()), floats) if big)
        for node in block.nodes:
            sources = [x for x in node.operands if x.dtype.is_float and x.data is None]
            grows = node.op is control.SPLICE and len(node.operands) > 1
            if sources and (grows or node.op is control.LOOP):
                assert plan.base(sources[0]) in plan.taken[node]


@pytest.mark.long
@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("how", APPENDS)
def test_a_sequence_that_grows_in_place_is_right(how, parallel):
    feeds = [{"x": normal(37), "trips": np.array(trips)} for trips in (0, 1, 30)]
    assert_agrees(compiled(appending(how), parallel=parallel), appending(how), feeds)

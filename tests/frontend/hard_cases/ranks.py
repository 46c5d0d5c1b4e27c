"""Ranks and lengths that only a run decides."""

import numpy as np

from .building import build, f32, i64, normal


def one_element_slice_as_bound():
    """v[i:i+1] of an input of free length serves as one bound, as in tf2onnx's crop_and_resize."""
    images, which = normal(266, 2, 4, 5, 3), np.array([1, 0, 1], dtype=np.int32)
    model = build(
        15,
        """g (float[batch,h,w,3] images, int32[boxes] which) => (float[?,?,?,3] picked) {
            trips = Size(which)
            picked = Loop(trips, always) <
                body = step (int64[1] i, bool go) => (bool again, float[?,?,3] image) {
                    next = Add(i, one)
                    start = Slice(which, i, next)
                    end = Add(start, one32)
                    alone = Slice(images, start, end, zero32)
                    image = Squeeze(alone, zero)
                    again = Identity(go)
                }
            >
        }""",
        always=np.array(True),
        zero=i64(0),
        one=i64(1),
        zero32=np.zeros(1, dtype=np.int32),
        one32=np.ones(1, dtype=np.int32),
    )
    return model, {"images": images, "which": which}, [images[which]]


def loop_value_changes_rank():
    """A value that a Loop carries may start with one rank and go on with another."""
    x = normal(221, 5, 4)
    model = build(
        17,
        """g (float[n,4] x, int64 trips) => (float[?] total) {
            total = Loop(trips, always, zero) <
                body = step (int64 i, bool go, float[] so_far) => (bool again, float[] more) {
                    row = Gather(x, i)
                    more = Add(so_far, row)
                    again = Identity(go)
                }
            >
        }""",
        always=np.array(True),
        zero=f32(0),
    )
    return model, {"x": x, "trips": np.array(5)}, [x.sum(axis=0)]


def rank_choice_inside_loop():
    """A squeeze that depends on a free size may give a result of a loop's body."""
    x = normal(224, 3, 1, 6)
    model = build(
        13,
        """g (float[3,batch,6] x) => (float[?,?] y) {
            y = Loop(trips, always) <
                body = step (int64 i, bool go) => (bool again, float[] squeezed) {
                    frame = Gather(x, i)
                    sizes = Shape(frame)
                    size = Gather(sizes, zero)
                    single = Equal(size, one)
                    squeezed = If(single) <
                        then_branch = drop () => (float[] a) { a = Squeeze(frame, zero) },
                        else_branch = keep () => (float[] b) { b = Identity(frame) }
                    >
                    again = Identity(go)
                }
            >
        }""",
        trips=np.array(3),
        always=np.array(True),
        zero=i64(0),
        one=i64(1),
    )
    return model, {"x": x}, [x[:, 0]]


def list_of_squeezed_tensors():
    """Tensors that a run squeezes alike can be appended to a list in a loop, and then joined."""
    x = normal(264, 3, 1, 4)
    model = build(
        17,
        """g (float[3,batch,4] x) => (float[?,?] y) {
            none = SequenceEmpty()
            all = Loop(trips, always, none) <
                body = step (int64 i, bool go, seq(float[]) old) => (bool again, seq(float[]) new) {
                    frame = Gather(x, i)
                    size = Shape<end = 1>(frame)
                    single = Equal(size, one)
                    squeezed = If(single) <
                        then_branch = drop () => (float[] a) { a = Squeeze(frame, zero) },
                        else_branch = keep () => (float[] b) { b = Identity(frame) }
                    >
                    item = Tanh(squeezed)
                    new = SequenceInsert(old, item)
                    again = Identity(go)
                }
            >
            y = ConcatFromSequence<axis = 0, new_axis = 1>(all)
        }""",
        trips=np.array(3),
        always=np.array(True),
        zero=i64(0),
        one=i64(1),
    )
    return model, {"x": x}, [np.tanh(x[:, 0])]


def many_rank_choices():
    """Many independent squeezes of data-dependent sizes compile, whose ranks soon meet again."""
    x, cuts = normal(227, 40), np.linspace(-1, 1, 8, dtype=np.float32)
    steps = "".join(
        f"""above{k} = Greater(x, cut{k})
            found{k} = NonZero(above{k})
            places{k} = Squeeze(found{k})
            picked{k} = Gather(x, places{k})
            sum{k} = ReduceSum<keepdims = 0>(picked{k})
        """
        for k in range(8)
    )
    sums = ", ".join(f"sum{k}" for k in range(8))
    model = build(
        17,
        f"g (float[n] x) => (float y) {{ {steps} y = Sum({sums}) }}",
        **{f"cut{k}": f32(cut) for k, cut in enumerate(cuts)},
    )
    return model, {"x": x}, [f32(sum(x[x > cut].sum() for cut in cuts))]


def list_input_of_free_length():
    """Pads, axes or repeats may be fed through an input whose length the model leaves free."""
    x = normal(230, 2, 3, 4)
    model = build(
        17,
        """g (float[2,3,4] x, int64[p] pads, int64[a] axes)
              => (float[?,?,?] padded, float[?,?,?] sums) {
            padded = Pad(x, pads)
            sums = ReduceSum(x, axes)
        }""",
    )
    feeds = {"x": x, "pads": i64(0, 1, 0, 2, 0, 1), "axes": i64(0, -1)}
    return model, feeds, [np.pad(x, [(0, 2), (1, 0), (0, 1)]), x.sum((0, 2), keepdims=True)]


def index_tuples_of_free_length():
    """The last size of ScatterND's indices may be free, as the other ranks determine it."""
    x, places, new = normal(232, 4, 5), i64(0, 1, 3, 2).reshape(2, 2), f32([7, 8])
    model = build(
        17,
        """g (float[4,5] x, int64[n,k] places, float[n] new) => (float[4,5] y) {
            y = ScatterND(x, places, new)
        }""",
    )
    y = x.copy()
    y[tuple(places.T)] = new
    return model, {"x": x, "places": places, "new": new}, [y]


def concat_skips_empty_part():
    """Concat leaves out a part that is empty in this run, whatever its other sizes are."""
    # The spec wants equal sizes. onnxruntime does this on purpose, and models rely on it.
    past, new = np.zeros((1, 2, 0, 4), dtype=np.float32), normal(234, 3, 2, 5, 4)
    model = build(
        17,
        """g (float[batch,2,before,4] past, float[batch,2,now,4] new) => (float[batch,2,?,4] y) {
            y = Concat<axis = 2>(past, new)
        }""",
    )
    return model, {"past": past, "new": new}, [new]


def scalar_input_fed_a_vector():
    """An input that is declared a scalar takes an array of shape [1], as in onnxruntime."""
    x = normal(236, 2, 3)
    model = build(17, """g (float[n,3] x, float gain) => (float[n,3] y) { y = Mul(x, gain) }""")
    return model, {"x": x, "gain": f32([2])}, [x * 2]


def sequence_of_mixed_ranks():
    """Any tensor of a sequence can be read back, though others have a higher rank."""
    matrix, vector = normal(238, 2, 3), normal(239, 3)
    model = build(
        17,
        """g (float[2,3] matrix, float[3] vector, int64 trips) => (float[3] y) {
            start = SequenceConstruct(matrix, vector)
            all = Loop(trips, always, start) <
                body = step (int64 i, bool go, seq(float[]) old) => (bool again, seq(float[]) new) {
                    new = SequenceInsert(old, matrix)
                    again = Identity(go)
                }
            >
            y = SequenceAt(all, one)
        }""",
        always=np.array(True),
        one=np.array(1),
    )
    return model, {"matrix": matrix, "vector": vector, "trips": np.array(2)}, [vector]


def sequence_grows_in_linear_time():
    """Building a sequence of a run-time length does not copy it for each tensor that is added."""
    x = normal(257, 2000, 8192)
    model = build(
        17,
        """g (float[n,8192] x, int64 trips) => (float[n,8192] y) {
            none = SequenceEmpty()
            all = Loop(trips, always, none) <
                body = step (int64 i, bool go, seq(float[]) old) => (bool again, seq(float[]) new) {
                    row = Gather(x, i)
                    flipped = Neg(row)
                    new = SequenceInsert(old, flipped)
                    again = Identity(go)
                }
            >
            y = ConcatFromSequence<axis = 0, new_axis = 1>(all)
        }""",
        always=np.array(True),
    )
    return model, {"x": x, "trips": np.array(len(x))}, [-x]


CASES = (
    one_element_slice_as_bound,
    loop_value_changes_rank,
    rank_choice_inside_loop,
    list_of_squeezed_tensors,
    many_rank_choices,
    list_input_of_free_length,
    index_tuples_of_free_length,
    concat_skips_empty_part,
    scalar_input_fed_a_vector,
    sequence_of_mixed_ranks,
    sequence_grows_in_linear_time,
)

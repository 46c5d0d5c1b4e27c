"""Arithmetic that must mean what the model wrote."""

import numpy as np
import onnx

from .building import build, f32, i64, normal, using


def tree_leaf_listed_repeatedly():
    """A one-target tree regressor counts a leaf's weight once, however often it is listed."""
    # skl2onnx lists each leaf once for each class under decision_leaf and decision_path, and
    # onnxruntime then agrees with scikit-learn. The spec is silent; the reference evaluator sums.
    x = f32([[-1, 0], [1, -1], [1, 1]])
    model = build(
        17,
        """g (float[n,2] x) => (int64[n,1] leaf) {
            number = ai.onnx.ml.TreeEnsembleRegressor<
                n_targets = 1,
                nodes_treeids = [0, 0, 0, 0, 0],
                nodes_nodeids = [0, 1, 2, 3, 4],
                nodes_featureids = [0, 0, 1, 0, 0],
                nodes_values = [0.0, 0.0, 0.5, 0.0, 0.0],
                nodes_modes = ["BRANCH_LEQ", "LEAF", "BRANCH_LEQ", "LEAF", "LEAF"],
                nodes_truenodeids = [1, 0, 3, 0, 0],
                nodes_falsenodeids = [2, 0, 4, 0, 0],
                target_treeids = [0, 0, 0, 0, 0, 0, 0, 0, 0],
                target_nodeids = [1, 1, 1, 3, 3, 3, 4, 4, 4],
                target_ids = [0, 0, 0, 0, 0, 0, 0, 0, 0],
                target_weights = [1.0, 1.0, 1.0, 3.0, 3.0, 3.0, 4.0, 4.0, 4.0]
            >(x)
            leaf = Cast<to = 7>(number)
        }""",
    )
    return using("ai.onnx.ml", model, 3), {"x": x}, [i64(1, 3, 4)[:, None]]


def _convolve(x: np.ndarray, w: np.ndarray, *pads: tuple[int, int]) -> np.ndarray:
    """Stride one, in float64."""
    space = tuple(range(2, x.ndim))
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *pads])
    windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[2:], space)
    sums = np.tensordot(windows, w, ([1, *range(x.ndim, windows.ndim)], [1, *space]))
    return np.moveaxis(sums, -1, 1)


def conv_counts_mask_exactly():
    """A Conv of ones over a 0/1 mask counts exactly, so a window inside a hole gives zero."""
    mask, ones = np.ones((1, 32, 32, 32), np.float32), np.ones((32, 32, 3, 3), np.float32)
    mask[:, :, 5:18, 7:21] = 0
    model = build(
        17,
        """g (float[1,32,32,32] mask) => (bool[1,32,32,32] hole) {
            count = Conv<pads = [1, 1, 1, 1]>(mask, ones)
            hole = Equal(count, zero)
        }""",
        ones=ones,
        zero=f32(0),
    )
    return model, {"mask": mask}, [_convolve(mask, ones, (1, 1), (1, 1)) == 0]


def conv_ignores_outside_window():
    """A huge fill value does not reach the Conv outputs whose windows do not hold it."""
    x, w = normal(202, 1, 64, 400), normal(203, 64, 64, 7) / 40
    x[:, :, 201:] = -1e9
    model = build(
        17,
        """g (float[1,64,time] x) => (float[1,64,201] past) {
            causal = Conv<pads = [6, 0]>(x, w)
            past = Slice(causal, start, end, axis)
        }""",
        w=w,
        start=i64(0),
        end=i64(201),
        axis=i64(2),
    )
    return model, {"x": x}, [f32(_convolve(x, w, (6, 0))[:, :, :201])]


def equal_products_cancel():
    """Each Mul rounds its result, so equal products cancel to zero and not to a residue."""
    side = np.abs(normal(206, 64)) + np.float32(1)
    leg = np.where(np.arange(64) % 2, side, side / 2)
    model = build(
        17,
        """g (float[n] side, float[n] leg) => (float[n] other_leg) {
            whole = Mul(side, side)
            part = Mul(leg, leg)
            rest = Sub(whole, part)
            other_leg = Sqrt(rest)
        }""",
    )
    return model, {"side": side, "leg": leg}, [np.sqrt(side * side - leg * leg)]


def exact_quotient_after_product():
    """An exact product divided by a constant stays exact, so truncating it loses nothing."""
    votes = f32(np.random.default_rng(208).random((200, 30)) > 0.5)
    ballots = f32(np.random.default_rng(209).random((30, 8)) > 0.1)
    model = build(
        17,
        """g (float[n,30] votes) => (int64[n,8] seats) {
            count = MatMul(votes, ballots)
            share = Div(count, quota)
            seats = Cast<to = 7>(share)
        }""",
        ballots=ballots,
        quota=f32(3),
    )
    return model, {"votes": votes}, [(votes @ ballots).astype(np.int64) // 3]


def mean_of_nothing_is_zero():
    """ReduceMean over no elements gives zero, which an exported EmbeddingBag's empty bag needs."""
    # The spec leaves it open. PyTorch's EmbeddingBag and onnxruntime give zero.
    table, ids, edges = normal(262, 9, 3), i64(1, 2, 3, 4, 5), i64(0, 2, 2, 5)
    model = build(
        17,
        """g (int64[n] ids, int64[4] edges) => (float[3,3] bags) {
            bags = Loop(trips, always) <
                body = step (int64 i, bool go) => (bool again, float[3] mean) {
                    here = Unsqueeze(i, zero)
                    next = Add(here, one)
                    start = Gather(edges, here)
                    end = Gather(edges, next)
                    own = Slice(ids, start, end)
                    rows = Gather(table, own)
                    mean = ReduceMean<axes = [0], keepdims = 0>(rows)
                    again = Identity(go)
                }
            >
        }""",
        table=table,
        trips=np.array(3),
        always=np.array(True),
        zero=i64(0),
        one=i64(1),
    )
    bags = [table[1:3].mean(axis=0), np.zeros(3), table[3:6].mean(axis=0)]
    return model, {"ids": ids, "edges": edges}, [f32(bags)]


def integer_power_is_exact():
    """Pow of int64 is exact where the result fits int64 but not the 53 bits of a float64."""
    x = i64(3, 123456789, -2000000011, 987654321)
    model = build(18, """g (int64[4] x) => (int64[4] y) { y = Pow(x, two) }""", two=np.array(2))
    return model, {"x": x}, [x * x]


def integer_mean_does_not_wrap():
    """ReduceMean of int32 gives the mean even where the sum does not fit int32."""
    # The spec is silent, and the reference evaluator wraps.
    stamps = np.array([[1_700_000_000, 1_700_000_300, 1_700_000_900], [4, 5, 9]], dtype=np.int32)
    model = build(
        17,
        """g (int32[2,3] stamps) => (int32[2] y) {
            y = ReduceMean<axes = [1], keepdims = 0>(stamps)
        }""",
    )
    return model, {"stamps": stamps}, [np.array([1_700_000_400, 6], dtype=np.int32)]


def _stumps(votes: list[int], classes: int) -> onnx.ModelProto:
    """A forest of stumps. Tree t gives class votes[t] for x <= 0, and class 0 otherwise."""
    trees = np.arange(len(votes))
    node = onnx.helper.make_node(
        "TreeEnsembleClassifier",
        ["x"],
        ["label", "scores"],
        domain="ai.onnx.ml",
        classlabels_int64s=list(range(classes)),
        nodes_treeids=trees.repeat(3).tolist(),
        nodes_nodeids=[0, 1, 2] * len(votes),
        nodes_featureids=[0] * 3 * len(votes),
        nodes_values=[0.0] * 3 * len(votes),
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"] * len(votes),
        nodes_truenodeids=[1, 0, 0] * len(votes),
        nodes_falsenodeids=[2, 0, 0] * len(votes),
        class_treeids=trees.repeat(2).tolist(),
        class_nodeids=[1, 2] * len(votes),
        class_ids=[c for vote in votes for c in (vote, 0)],
        class_weights=[1 / len(votes)] * 2 * len(votes),
    )
    model = build(17, "g (float[n,1] x) => (int64[n] label) { label = Identity(x) }")
    model.graph.node[0].CopyFrom(node)
    return using("ai.onnx.ml", model)


def forest_tie_takes_first_class():
    """Classes with equal votes tie whatever the order of the trees, and the first one wins."""
    votes = np.random.default_rng(0).permutation([0] * 4 + [1] * 48 + [2] * 48).tolist()
    return _stumps(votes, 3), {"x": f32([[-1], [1]])}, [i64(1, 0)]


def _spectrum_rebuilt(x: np.ndarray, length: int, hop: int):
    """An STFT, split as PyTorch exports abs and angle, and joined again."""
    window = f32(np.hanning(length + 1)[:-1])
    model = build(
        17,
        """g (float[b,n] x) => (float[b,frames,bins] y) {
            spectrum = STFT(x, hop, window, length)
            re = Gather<axis = 3>(spectrum, first)
            im = Gather<axis = 3>(spectrum, second)
            magnitude = ReduceL2<axes = [3], keepdims = 0>(spectrum)
            ratio = Div(im, re)
            angle = Atan(ratio)
            above = Greater(im, zero)
            left = Less(re, zero)
            more = Add(angle, pi)
            less = Sub(angle, pi)
            turned = Where(above, more, less)
            phase = Where(left, turned, angle)
            cosine = Cos(phase)
            y = Mul(magnitude, cosine)
        }""",
        hop=np.array(hop),
        window=window,
        length=np.array(length),
        first=np.array(0),
        second=np.array(1),
        zero=f32(0),
        pi=f32(np.pi),
    )
    frames = np.lib.stride_tricks.sliding_window_view(x, length, axis=1)[:, ::hop]
    return model, {"x": x}, [f32(np.fft.rfft(frames.astype(np.float64) * window).real)]


def phase_of_a_steady_signal():
    """A bin that cancels to zero has a phase, as in PyTorch. One NaN would spoil a waveform."""
    return _spectrum_rebuilt(f32(np.linspace(0.05, 0.2, 64)[:, None] * np.ones(40)), 20, 5)


def _nearest(given: int, wanted: int, mode: str):
    x = np.arange(given * given, dtype=np.float32).reshape(1, 1, given, given)
    model = build(
        17,
        f"""g (float[1,1,h,w] x, int64[4] sizes) => (float[1,1,a,b] y) {{
            y = Resize<mode = "nearest", nearest_mode = "{mode}">(x, "", "", sizes)
        }}""",
    )
    twice = (
        2 * np.arange(wanted) + 1
    ) * given  # Over 2 * wanted, this is the coordinate plus a half.
    picks = (twice - (mode == "round_prefer_floor")) // (2 * wanted)
    return model, {"x": x, "sizes": i64(1, 1, wanted, wanted)}, [x[:, :, picks][:, :, :, picks]]


def nearest_resize_at_a_tie():
    """A coordinate exactly between two pixels rounds as the mode says, not as float32 drifts."""
    return _nearest(14, 19, "round_prefer_floor")


CASES = (
    tree_leaf_listed_repeatedly,
    conv_counts_mask_exactly,
    conv_ignores_outside_window,
    equal_products_cancel,
    exact_quotient_after_product,
    mean_of_nothing_is_zero,
    integer_power_is_exact,
    integer_mean_does_not_wrap,
    forest_tie_takes_first_class,
    phase_of_a_steady_signal,
    nearest_resize_at_a_tie,
)

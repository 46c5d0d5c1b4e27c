"""Fusion, shapes and attributes at their corners."""

import numpy as np

from ..model_runs import parse
from .building import f32, i64, normal, softmax


def fused_intermediate_is_output():
    """A value inside a fusable chain stays available to other users and as a graph output."""
    x, w, b = normal(1, 5, 12), normal(2, 12, 7), normal(3, 7)
    model = parse(
        """g (float[5,12] x) => (float[5,7] gated, float[5,7] gate, float[5,7] side) {
            product = MatMul(x, w)
            biased = Add(product, b)
            gate = Sigmoid(biased)
            gated = Mul(biased, gate)
            side = Sub(product, gated)
        }""",
        opset=17,
        w=w,
        b=b,
    )
    product = x.astype(np.float64) @ w
    gate = 1 / (1 + np.exp(-(product + b)))
    gated = (product + b) * gate
    return model, {"x": x}, [f32(gated), f32(gate), f32(product - gated)]


def attention_fully_masked_row():
    """A query with every key at -inf gives zeros via the IsNaN guard; other rows are unaffected."""
    q, k, v = normal(4, 1, 2, 4, 8), normal(5, 1, 2, 6, 8), normal(6, 1, 2, 6, 8)
    keep = np.ones((4, 6), dtype=bool)
    keep[0, :5] = False
    keep[1, 3:] = False
    keep[2, :] = False
    model = parse(
        """g (float[1,2,4,8] q, float[1,2,6,8] k, float[1,2,6,8] v, bool[4,6] keep)
              => (float[1,2,4,8] y) {
            kt = Transpose<perm = [0, 1, 3, 2]>(k)
            dots = MatMul(q, kt)
            scaled = Mul(dots, scale)
            bias = Where(keep, zero, minus_inf)
            scores = Add(scaled, bias)
            raw = Softmax<axis = -1>(scores)
            undefined = IsNaN(raw)
            weights = Where(undefined, zero, raw)
            y = MatMul(weights, v)
        }""",
        opset=17,
        scale=f32(0.25),
        zero=f32(0),
        minus_inf=f32(-np.inf),
    )
    scores = np.where(keep, q.astype(np.float64) @ k.swapaxes(2, 3) * 0.25, -np.inf)
    live = keep.any(axis=1)
    weights = np.zeros_like(scores)
    weights[:, :, live] = softmax(scores[:, :, live])
    return model, {"q": q, "k": k, "v": v, "keep": keep}, [f32(weights @ v)]


def attention_masked_row_of_nan_values():
    """Weights of zero still multiply the values, so a NaN among those reaches a masked row."""
    model, feeds, (y,) = attention_fully_masked_row()
    feeds["v"][0, 1, 4, 3] = y[0, 1, :, 3] = np.nan
    return model, feeds, [y]


def resize_fractional_scale():
    """Resize maps coordinates with the given scale, not with the ratio of the rounded sizes."""
    x = normal(7, 1, 2, 5, 7)
    model = parse(
        """g (float[1,2,5,7] x) => (float[1,2,8,12] nearest, float[1,2,8,12] linear) {
            nearest = Resize<mode = "nearest", nearest_mode = "floor">(x, , scales)
            linear = Resize<mode = "linear">(x, , scales)
        }""",
        opset=18,
        scales=f32([1, 1, 1.75, 1.75]),
    )
    rows = np.clip((np.arange(8) + 0.5) / 1.75 - 0.5, 0, 4)
    cols = np.clip((np.arange(12) + 0.5) / 1.75 - 0.5, 0, 6)
    nearest = x[:, :, rows.astype(int)][:, :, :, cols.astype(int)]
    row_mix = np.maximum(0, 1 - np.abs(rows[:, None] - np.arange(5)))
    col_mix = np.maximum(0, 1 - np.abs(cols[:, None] - np.arange(7)))
    return model, {"x": x}, [nearest, f32(row_mix @ x @ col_mix.T)]


def average_pool_ceil_mode():
    """ceil_mode adds a partial window but none that starts in the end padding; divisors follow."""
    # No window here both overhangs the padding and counts it: the spec leaves that divisor open.
    x = normal(8, 1, 2, 6, 5)
    model = parse(
        """g (float[1,2,6,5] x) => (float[1,2,4,3] without_pad, float[1,2,4,3] with_pad) {
            without_pad = AveragePool<kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1,
                                      pads = [1, 1, 1, 1]>(x)
            with_pad = AveragePool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1,
                                   pads = [1, 1, 1, 1], count_include_pad = 1>(x)
        }""",
        opset=22,
    )
    without_pad, with_pad = np.empty((2, 1, 2, 4, 3), dtype=np.float32)
    for i, j in np.ndindex(4, 3):
        top, cols = max(2 * i - 1, 0), slice(max(2 * j - 1, 0), 2 * j + 1)
        without_pad[:, :, i, j] = x[:, :, top : 2 * i + 2, cols].mean(axis=(2, 3))
        with_pad[:, :, i, j] = x[:, :, top : 2 * i + 1, cols].sum(axis=(2, 3)) / 4
    return model, {"x": x}, [without_pad, with_pad]


def conv_transpose_auto_pad():
    """SAME_* gives input x stride; an odd crop falls at the end (UPPER) or the start (LOWER)."""
    x, w = normal(9, 1, 2, 4, 5), normal(10, 2, 3, 3, 3)
    model = parse(
        """g (float[1,2,4,5] x) => (float[1,3,8,10] upper, float[1,3,8,10] lower) {
            upper = ConvTranspose<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)
            lower = ConvTranspose<auto_pad = "SAME_LOWER", strides = [2, 2]>(x, w)
        }""",
        opset=17,
        w=w,
    )
    full = np.zeros((1, 3, 9, 11))
    for i, j in np.ndindex(3, 3):
        full[:, :, i : i + 8 : 2, j : j + 10 : 2] += np.einsum("nchw,cm->nmhw", x, w[:, :, i, j])
    return model, {"x": x}, [f32(full[:, :, :-1, :-1]), f32(full[:, :, 1:, 1:])]


def slice_negative_step_int64_limits():
    """Slice walks backwards from start and clamps INT64_MIN/INT64_MAX ends on a symbolic axis."""
    x = normal(11, 7, 6)
    limits = np.iinfo(np.int64)
    model = parse(
        """g (float[n,6] x) => (float[n,6] flipped, float[n,2] stepped, float[m,6] tail) {
            flipped = Slice(x, minus_one, lowest, zero, minus_one)
            stepped = Slice(x, five, one, one, minus_three)
            tail = Slice(x, one, highest, zero, two)
        }""",
        opset=17,
        lowest=i64(limits.min),
        highest=i64(limits.max),
        minus_three=i64(-3),
        minus_one=i64(-1),
        zero=i64(0),
        one=i64(1),
        two=i64(2),
        five=i64(5),
    )
    return model, {"x": x}, [x[::-1].copy(), x[:, 5:1:-3].copy(), x[1::2].copy()]


def reshape_chain_with_zeros():
    """A 0 in a Reshape target copies that node's own input dim, or is literal under allowzero."""
    x, empty = normal(12, 2, 3, 4), normal(13, 5, 0, 2)
    model = parse(
        """g (float[2,3,4] x, float[5,0,2] empty) => (float[6,2,2] y, float[0,7,0] z) {
            merged = Reshape(x, merge)
            y = Reshape(merged, split)
            flat = Reshape(empty, flatten)
            z = Reshape<allowzero = 1>(flat, literal)
        }""",
        opset=17,
        merge=i64(6, 4),
        split=i64(0, 2, -1),
        flatten=i64(10, -1),
        literal=i64(0, 7, 0),
    )
    return model, {"x": x, "empty": empty}, [x.reshape(6, 2, 2), empty.reshape(0, 7, 0)]


def integer_div_mod_signs():
    """Integer Div truncates and Mod follows fmod, exactly alike when folded and at run time."""
    a, b = i64(11, -11, 11, -11, 0, 2**60 + 7), i64(4, 4, -4, -4, -9, 3)
    model = parse(
        """g (int64[6] a, int64[6] b) => (int64[6] div, int64[6] mod, int64[6] folded_div,
                                          int64[6] folded_mod, int64[4] folded_rem) {
            div = Div(a, b)
            mod = Mod(a, b)
            folded_div = Div(const_a, const_b)
            folded_mod = Mod(const_a, const_b)
            folded_rem = Mod<fmod = 1>(small_a, small_b)
        }""",
        opset=17,
        const_a=a,
        const_b=b,
        small_a=a[:4],
        small_b=b[:4],
    )
    div, mod = (a - np.fmod(a, b)) // b, np.mod(a, b)
    return model, {"a": a, "b": b}, [div, mod, div, mod, np.fmod(a[:4], b[:4])]


def nan_through_relu_max_clip():
    """NaN passes through Relu, Clip and either operand of Max and Min, as it does in NumPy."""
    # The operator text is silent on NaN; onnxruntime and the reference evaluator agree on this.
    x, other = normal(14, 19), normal(15, 19)
    x[[0, 9, 18]] = np.nan
    other[[3, 9, 17]] = np.nan
    model = parse(
        """g (float[19] x, float[19] other)
              => (float[19] relu, float[19] clip, float[19] high, float[19] low) {
            relu = Relu(x)
            clip = Clip(x, floor, ceiling)
            high = Max(x, other)
            low = Min(x, other)
        }""",
        opset=17,
        floor=f32(-0.5),
        ceiling=f32(0.5),
    )
    expected = [np.maximum(x, 0), np.clip(x, -0.5, 0.5), np.maximum(x, other), np.minimum(x, other)]
    return model, {"x": x, "other": other}, [f32(value) for value in expected]


def softmax_before_opset_13():
    """Before opset 13, Softmax normalises over all dims from axis on, and axis defaults to 1."""
    x = normal(16, 2, 3, 2, 5)
    model = parse(
        """g (float[2,3,2,5] x) => (float[2,3,2,5] by_default, float[2,3,2,5] from_two) {
            by_default = Softmax(x)
            from_two = Softmax<axis = 2>(x)
        }""",
        opset=11,
    )
    return model, {"x": x}, [softmax(x.reshape(rows, -1)).reshape(x.shape) for rows in (2, 6)]


def overridable_initializer():
    """An initializer that is also a graph input is a default: a fed value replaces it."""
    x, gain, offset = normal(17, 3, 4), normal(18, 4), normal(19, 4)
    model = parse(
        """g (float[3,4] x, float[4] gain, float[4] offset) => (float[3,4] y) {
            squared = Mul(gain, gain)
            scaled = Mul(x, squared)
            y = Add(scaled, offset)
        }""",
        opset=17,
        gain=np.ones(4, dtype=np.float32),
        offset=offset,
    )
    return model, {"x": x, "gain": gain}, [x * (gain * gain) + offset]


def loop_captures_outer_value():
    """A Loop with constant inputs is not constant when its body, or a nested If, captures data."""
    x = normal(20, 3)
    model = parse(
        """g (float[3] x) => (float[3] total, float[4,3] history) {
            alias = Identity(x)
            squared = Mul(x, x)
            total, history = Loop(trips, always, start) <
                body = step (int64 i, bool go, float[3] acc)
                            => (bool again, float[3] updated, float[3] seen) {
                    early = Less(i, one)
                    term = If(early) <
                        then_branch = first () => (float[3] a) { a = Neg(alias) },
                        else_branch = later () => (float[3] b) { b = Add(squared, acc) }
                    >
                    updated = Add(acc, term)
                    seen = Identity(updated)
                    again = Identity(go)
                }
            >
        }""",
        opset=17,
        trips=np.array(4, dtype=np.int64),
        one=np.array(1, dtype=np.int64),
        always=np.array(True),
        start=np.zeros(3, dtype=np.float32),
    )
    history = [-x]
    for _ in range(3):
        history.append(history[-1] + (x * x + history[-1]))
    return model, {"x": x}, [history[-1], np.stack(history)]


def layer_norm_large_mean():
    """LayerNormalization stays accurate when the mean is far larger than the spread."""
    # Small whole offsets that sum to zero keep the float32 mean exact in any summation order.
    half = np.random.default_rng(21).integers(-4, 5, size=(3, 16))
    x = f32(np.concatenate([half, -half], axis=1) + np.array([[0], [3000], [-50000]]))
    scale, bias = normal(22, 32), normal(23, 32)
    model = parse(
        """g (float[3,32] x) => (float[3,32] y) { y = LayerNormalization(x, scale, bias) }""",
        opset=17,
        scale=scale,
        bias=bias,
    )
    centred = x - x.mean(axis=1, keepdims=True, dtype=np.float64)
    y = centred / np.sqrt((centred**2).mean(axis=1, keepdims=True) + 1e-5) * scale + bias
    return model, {"x": x}, [f32(y)]


def matmul_u8s8_no_saturation():
    """uint8 x int8 products accumulate exactly in int32, even where a pair overflows int16."""
    rng = np.random.default_rng(24)
    a = rng.integers(200, 256, size=(5, 64)).astype(np.uint8)
    b = (rng.integers(100, 128, size=(64, 18)) * np.tile([1, -1], 9)).astype(np.int8)
    model = parse(
        """g (uint8[5,64] a) => (int32[5,18] y) { y = MatMulInteger(a, b, a_zero) }""",
        opset=17,
        b=b,
        a_zero=np.array(3, dtype=np.uint8),
    )
    return model, {"a": a}, [(a.astype(np.int32) - 3) @ b.astype(np.int32)]


def stale_value_info():
    """Shapes follow from the inputs; an inner annotation left over from batch 1 is not trusted."""
    x = normal(25, 3, 2, 4)
    model = parse(
        """g (float[batch,2,4] x) => (float[batch,?] y) <float[1,2,4] hidden> {
            hidden = Tanh(x)
            leading = Shape<end = 1>(hidden)
            target = Concat<axis = 0>(leading, rest)
            y = Reshape(hidden, target)
        }""",
        opset=17,
        rest=i64(-1),
    )
    return model, {"x": x}, [np.tanh(x).reshape(3, 8)]


CASES = (
    fused_intermediate_is_output,
    attention_fully_masked_row,
    attention_masked_row_of_nan_values,
    resize_fractional_scale,
    average_pool_ceil_mode,
    conv_transpose_auto_pad,
    slice_negative_step_int64_limits,
    reshape_chain_with_zeros,
    integer_div_mod_signs,
    nan_through_relu_max_clip,
    softmax_before_opset_13,
    overridable_initializer,
    loop_captures_outer_value,
    layer_norm_large_mean,
    matmul_u8s8_no_saturation,
    stale_value_info,
)

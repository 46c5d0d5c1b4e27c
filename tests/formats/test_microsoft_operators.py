"""Single com.microsoft operators, in the forms that the optimiser's small models do not reach."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from formats.engines import (
    MICROSOFT,
    Reference,
    assert_agrees,
    assert_close,
    integers,
    normal,
    one_node,
)

node = partial(one_node, domain=MICROSOFT)
EVERY = range(20)
X = normal(2, 5, 16)
COS, SIN = np.cos(normal(12, 8)), np.sin(normal(12, 8))
SCALE, U8_ZERO = np.array(0.02, np.float32), np.array(120, np.uint8)


def i32(values):
    return np.array(values, np.int32)


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize(
    "mask",
    [
        None,
        i32([8, 3]),
        i32([8, 6, 1, 0]),
        i32([8, 3, 2, 5, 10, 0, 8, 16]),
        i32(normal(2, 8) > -1),
        i32(normal(2, 5, 8) > -1),
    ],
)
def test_attention(engine, mask, unidirectional):
    inputs = X, normal(16, 48) / 4, normal(48), mask, normal(2, 2, 4, 3, 4)
    attrs = {"num_heads": 4, "unidirectional": unidirectional, "outputs": 2}
    assert_agrees(engine, *node("Attention", *inputs, fed=(0, 3, 4), free=[1], **attrs))


def test_attention_with_wider_values_and_a_bias(engine):
    attrs = {"num_heads": 2, "qkv_hidden_sizes": [8, 8, 12], "scale": 0.3}
    inputs = X, normal(16, 28) / 4, normal(28), None, None, normal(1, 2, 5, 5)
    assert_agrees(engine, *node("Attention", *inputs, **attrs))


@pytest.mark.parametrize(
    ("inputs", "attrs"),
    [
        ((X, normal(2, 7, 16), normal(2, 7, 24), normal(56), i32([7, 2])), {}),
        ((X, normal(2, 4, 7, 4), normal(2, 4, 7, 4, seed=1), normal(48)), {}),
        ((X, X * 2, -X, None, i32(normal(2, 5) > -1), normal(2, 1, 5, 5)), {"scale": 0.1}),
        (
            (X, X * 2, -X, None, None, None, normal(2, 4, 3, 4), normal(2, 4, 3, 4, seed=1)),
            {"unidirectional": 1, "outputs": 3},
        ),
        ((X, X * 2, -X, None, i32([5, 3, 2, 5, 10, 0, 5, 10])), {"free": [0]}),
        ((X[:, :1], X, -X), {"unidirectional": 1}),
    ],
)
def test_multi_head_attention(engine, inputs, attrs):
    assert_agrees(engine, *node("MultiHeadAttention", *inputs, fed=EVERY, num_heads=4, **attrs))


@pytest.mark.parametrize(
    "attrs",
    [
        {},
        {"do_rotary": 1, "local_window_size": 2},
        {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 2.0, "smooth_softmax": 1},
    ],
)
def test_group_query_attention_prompts_then_decodes(engine, attrs):
    def step(length, past, ends):
        q, k, v = (normal(2, length, 16 * heads, seed=s) for s, heads in enumerate((4, 2, 2)))
        return q, k, v, *past, i32(ends) - 1, i32(max(ends)), COS, SIN

    inputs = step(5, [normal(2, 2, 0, 16)] * 2, [5, 5])
    sizes = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
    model, feeds = node("GroupQueryAttention", *inputs, fed=range(7), **sizes, **attrs)
    for info, axis in zip(model.graph.input, (1, 1, 1, 2, 2)):
        info.type.tensor_type.shape.dim[axis].dim_param = f"length{axis}"
    ours, theirs = engine(model), Reference(model)
    # The last step has a shorter second entry, and a cache with room to spare.
    for ends in ([6, 6], [6, 4], None):
        expected = theirs(feeds)
        assert_close(ours(feeds), expected)
        feeds = ends and dict(zip(feeds, step(1, expected[1:], ends)))


def test_group_query_attention_packed_with_bias_and_sinks(engine):
    inputs = [normal(1, 3, 128), None, None, normal(1, 2, 4, 16), normal(1, 2, 4, 16, seed=1)]
    inputs += [i32([6]), i32(7), COS, SIN, np.array([[9, 2, 4]]), normal(1, 4, 3, 7), normal(4)]
    attrs = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3}
    assert_agrees(engine, *node("GroupQueryAttention", *inputs, fed=EVERY, **attrs))


@pytest.mark.parametrize("positions", [np.array([3]), np.array([[4, 1, 0, 9, 2]] * 2)])
@pytest.mark.parametrize(
    ("x", "attrs"),
    [
        (normal(2, 5, 32), {}),
        (normal(2, 3, 5, 16), {"interleaved": 1}),
        (normal(2, 5, 48), {"num_heads": 2, "rotary_embedding_dim": 16}),
    ],
)
def test_rotary_embedding(engine, x, attrs, positions):
    assert_agrees(engine, *node("RotaryEmbedding", x, positions, COS, SIN, fed=(0, 1), **attrs))


@pytest.mark.parametrize(
    ("x", "attrs"),
    [
        (normal(2, 5, 32), {"num_heads": 2, "scale": 1.5}),
        (normal(2, 3, 5, 16), {"interleaved": 1, "mrope_layout": 1}),
        (normal(2, 5, 48), {"num_heads": 2, "rotary_embedding_dim": 16, "mrope_layout": 1}),
    ],
)
@pytest.mark.parametrize("sections", [[4, 2, 2], [1, 4, 3]])
def test_multimodal_rotary_embedding(engine, x, attrs, sections):
    positions = integers(np.uint8, 3, 2, 5).astype(np.int64) % 12
    attrs |= {"mrope_section": sections, "fed": (0, 1), "free": [0]}
    assert_agrees(engine, *node("MRotaryEmbedding", x, positions, COS, SIN, **attrs))


def test_rotary_embedding_of_a_packed_batch(engine):
    inputs = normal(1, 15, 32), np.arange(15)[None] % 6, COS, SIN
    assert_agrees(engine, *node("RotaryEmbedding", *inputs, fed=(0, 1), is_packed_batching=1))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_max_pool_with_channels_last(engine, dtype):
    attrs = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1], "ceil_mode": 1}
    assert_agrees(engine, *node("NhwcMaxPool", integers(dtype, 2, 8, 7, 19), free=[1, 2], **attrs))


IMAGE, KERNEL, ROW = normal(1, 4, 6, 6), normal(4, 4, 3, 3), normal(16)
# Weights of 7 bits, because ONNX Runtime's kernels for these operators saturate on 8.
BYTES, WEIGHTS = integers(np.uint8, 2, 5, 16), integers(np.int8, 16, 6) // 2
SUMMED = {"outputs": ["y", "", "", "sum"], "fed": (0, 1)}
FLOAT_CASES = [
    ("Gelu", [X], {}),
    ("BiasGelu", [X, ROW], {}),
    ("FastGelu", [X, ROW], {}),
    ("QuickGelu", [X], {"alpha": 1.0}),
    ("FusedMatMul", [X, normal(5, 2, 3)], {"transA": 1, "transBatchB": 1, "alpha": 0.5}),
    ("FusedGemm", [X[0], X[1]], {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.3}),
    (
        "FusedConv",
        [IMAGE, KERNEL, normal(4), IMAGE],
        {"pads": [1] * 4, "activation": "Clip", "activation_params": [0.0, 6.0]},
    ),
    ("FusedConv", [IMAGE, KERNEL], {"activation": "HardSigmoid", "activation_params": [0.1, 0.4]}),
    ("SkipLayerNormalization", [X, X[0], ROW, -ROW, ROW / 2], SUMMED),
    ("SkipSimplifiedLayerNormalization", [X, X * 2, ROW, ROW / 2], SUMMED),
    ("SimplifiedLayerNormalization", [X, ROW], {"domain": "", "outputs": 2}),
    ("CDist", [X[0], X[1]], {"metric": "euclidean"}),
    (
        "EmbedLayerNormalization",
        [i32([[1, 4, 2]]), i32([[0, 1, 1]]), X[0], X[1], X[0, 3:], ROW, -ROW, i32([[1, 1, 0]])],
        {"outputs": 3, "fed": (0, 1, 7)},
    ),
    ("DynamicQuantizeMatMul", [X, WEIGHTS, abs(normal(6)), None, normal(6)], {}),
    ("MatMulIntegerToFloat", [BYTES, WEIGHTS, SCALE, abs(normal(6)), U8_ZERO], {}),
    (
        "QGemm",
        [BYTES[0], SCALE, U8_ZERO, WEIGHTS.T, SCALE, np.int8(0), i32(range(6))],
        {"transB": 1, "alpha": 0.5},
    ),
    (
        "QAttention",
        [BYTES, np.tile(WEIGHTS, 8), normal(48), SCALE, SCALE / 10, i32([5, 2]), U8_ZERO],
        {"num_heads": 2},
    ),
]


@pytest.mark.parametrize(
    ("op_type", "inputs", "attrs"), FLOAT_CASES, ids=lambda x: str(x)[:32] * isinstance(x, str)
)
def test_fused_operators(engine, op_type, inputs, attrs):
    assert_agrees(engine, *node(op_type, *inputs, **attrs))


@pytest.mark.parametrize("zeros", ["none", "packed", "floats"])
@pytest.mark.parametrize(("bits", "k"), [(4, 96), (4, 70), (8, 96), (2, 96)])
def test_matmul_of_few_bits(engine, bits, k, zeros):
    if zeros == "floats" and bits == 8:
        zeros = "none"  # ONNX Runtime takes no float zero points with 8 bits.
    zero = {"packed": integers(np.uint8, 19, -(-3 * bits // 8)), "floats": normal(19, 3)}.get(zeros)
    inputs = normal(2, 3, k), integers(np.uint8, 19, 3, 4 * bits), normal(19, 3), zero
    attrs = {"K": k, "N": 19, "bits": bits, "block_size": 32, "free": [1]}
    assert_agrees(engine, *node("MatMulNBits", *inputs, None, normal(19), **attrs))


@pytest.mark.parametrize("packed", [False, True])
def test_gather_from_blocks(engine, packed):
    table, zeros = integers(np.uint8, 7, 48), integers(np.uint8, 7, 3)
    if packed:
        table, zeros = table[:, :24], zeros[:, :2]
    else:
        table, zeros = table.astype(ml_dtypes.int4), zeros.astype(ml_dtypes.int4)
    inputs = table, np.array([[6, -2], [0, 9]]), normal(7, 3), zeros
    assert_agrees(engine, *node("GatherBlockQuantized", *inputs, fed=[1], block_size=16))


def test_quantised_where(engine):
    inputs = X > 0, BYTES, SCALE, U8_ZERO, BYTES[0], SCALE * 1.7, U8_ZERO, SCALE * 1.3, U8_ZERO
    assert_agrees(engine, *node("QLinearWhere", *inputs), steps=1)


@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"),
    [
        ((1, 1), "f4", 1e-6),
        ((3, 2, 5, 5), "f4", 1e-4),
        ((19, 19), "f8", 1e-11),
        ((2, 2), "f2", 1e-3),
    ],
)
def test_inverse(engine, shape, dtype, tolerance):
    x = normal(*shape).astype(dtype)
    x[..., 0, 0] *= shape[-1] == 1  # So that rows must be exchanged.
    assert_agrees(engine, *node("Inverse", x, free=range(4)), tolerance=tolerance)

"""Attention over caches in their less common forms, with random attributes and free sizes."""

from functools import partial
from itertools import product

import numpy as np
import onnxruntime
from formats.engines import (
    MICROSOFT,
    Reference,
    assert_agrees,
    assert_close,
    each,
    integers,
    normal,
    one_node,
)
from onnx import TensorProto

node = partial(one_node, domain=MICROSOFT, fed=range(20))
COS, SIN = np.cos(normal(40, 8)), np.sin(normal(40, 8))
HEADS = {"num_heads": 4, "kv_num_heads": 2}
i32 = partial(np.array, dtype=np.int32)


def tokens(batch, length, new=None):
    lengths = (length, *[length if new is None else new] * 2)
    return [normal(batch, n, 16 * h, seed=k) for k, (n, h) in enumerate(zip(lengths, (4, 2, 2)))]


def caches(batch, capacity):
    return [normal(batch, 2, capacity, 16, seed=k) for k in (0, 1)]


def with_free_lengths(model, feeds):
    for info in model.graph.input:
        dims = info.type.tensor_type.shape.dim
        if len(dims) >= 3 and info.name < "x5" and len(info.name) == 2:
            dims[-2].dim_param = info.name
    for info in model.graph.output[3:]:
        info.type.tensor_type.elem_type = TensorProto.FLOAT
    return model, feeds


def grouped(qkv, past, ends, total, *rest, outputs=3, **attrs):
    inputs = *qkv, *past, i32(ends) - 1, i32(total), COS, SIN, *rest
    return with_free_lengths(
        *node("GroupQueryAttention", *inputs, outputs=outputs, **HEADS, **attrs)
    )


def random_options(rng):
    options = [{"do_rotary": 1}, {"local_window_size": 3}, {"softcap": 2.0}, {"smooth_softmax": 1}]
    return {key: value for option in options if rng.integers(2) for key, value in option.items()}


@each("length,ends,total", [(1, [6, 4], 6), (3, [5], 5), (6, [6, 6], 6), (1, [6], 6)])
def test_a_layer_that_reads_the_cache_of_another(engine, length, ends, total):
    attrs = random_options(np.random.default_rng([length, *ends]))
    qkv, past = tokens(len(ends), length, 0), caches(len(ends), 6)
    assert_agrees(engine, *grouped(qkv, past, ends, total, **attrs))


@each("ids", [[[1, 1, 0, 1], [0, 1, 2, 3]], [[7, 2, 9, 4], [3, 3, 3, 3]]])
def test_a_first_prompt_counts_on_from_its_first_position(engine, ids):
    assert_agrees(
        engine, *grouped(tokens(2, 4), caches(2, 0), [4, 4], 4, np.array(ids), do_rotary=1)
    )


@each("seed", range(4))
def test_scores_as_an_output(engine, seed):
    attrs = random_options(np.random.default_rng(seed)) | {"qk_output": 1 + seed % 2, "outputs": 4}
    bias = normal(1, 4, 2, 6)
    assert_agrees(engine, *grouped(tokens(1, 2), caches(1, 8), [5], 6, None, bias, **attrs))


@each("bits,kind", product([8, 4], ["PER_TENSOR", "PER_CHANNEL"]))
def test_quantised_cache(engine, bits, kind):
    past = [integers(np.int8 if bits == 8 else np.uint8, 2, 2, 6, 2 * bits, seed=k) for k in (0, 1)]
    shape = (1,) if kind == "PER_TENSOR" else (1, 2, 1, 16)
    scales = [(1 + abs(normal(*shape, seed=k))) / 2 ** (bits - 1) for k in (0, 1)]
    attrs = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits, "do_rotary": 1}
    assert_agrees(engine, *grouped(tokens(2, 1), past, [5, 3], 5, *[None] * 3, *scales, **attrs))


@each("seed", range(6))
def test_padded_chunks_and_sliding_caches(engine, seed):
    """Rows that the operator leaves unspecified are left out."""
    rng, slides = np.random.default_rng(seed), seed % 3 > 0
    window, capacity = 3, int(rng.integers(3, 6)) if slides else 30
    attrs = random_options(rng) | {"local_window_size": window, "sliding_window_cache": int(slides)}
    batch, padded = (1, False) if seed % 3 == 2 else (2, True)
    past, ends, ours = caches(batch, capacity), np.zeros(batch, int), None
    for length in (4, 1, 7, 1, 1, 2):
        counts = rng.integers(0 if ends.all() else 1, length + 1, batch) if padded else [length]
        ends += counts
        total = 30 if padded else ends[0]
        bias = normal(1, 4, length, total) if seed % 2 else None
        rest = None, bias, *[None] * 5, i32(counts) if padded else None
        model, feeds = grouped(tokens(batch, length), past, ends, total, *rest, **attrs)
        for info in model.graph.input:
            for dim in info.type.tensor_type.shape.dim[2:] if info.name == "x10" else ():
                dim.Clear()
        ours = ours or engine(model)
        (y, *present), (expected, *past) = ours(feeds), Reference(model)(feeds)
        slack = capacity - window + 1
        for b, held in enumerate(ends + slack * (-np.maximum(ends - capacity, 0) // slack)):
            assert_close([y[b, : counts[b]]], [expected[b, : counts[b]]])
            assert_close([x[b, :, :held] for x in present], [x[b, :, :held] for x in past])


@each("length,ends", [(40, [40, 40]), (1, [37, 37]), (1, [2, 2])])
def test_sparse_attention(engine, length, ends):
    """ONNX Runtime runs it only with each cache bound as both an input and an output."""
    rows, columns = i32([[0, 1, 3, 5], [0, 1, 2, 4]]), i32([[0, 0, 1, 1, 2], [0, 1, 0, 2, -1]])
    inputs = *tokens(2, length), *caches(2, 48), rows, columns, i32(max(ends)), i32(ends), COS, SIN
    attrs = {"sparse_block_size": 16, "do_rotary": 1, "outputs": 3, **HEADS}
    fed = range(9) if length == 1 else (0, 1, 2, 3, 4, 7, 8)
    model, feeds = with_free_lengths(*node("SparseAttention", *inputs, fed=fed, **attrs))
    session = Reference(model).session
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    binding.bind_ortvalue_output("y1", values["x3"])
    binding.bind_ortvalue_output("y2", values["x4"])
    session.run_with_iobinding(binding)
    assert_close(engine(model)(feeds), binding.copy_outputs_to_cpu())


def own_heads(batch, length):
    return [normal(batch, length, 32, seed=k) for k in range(3)]


BEAMS = i32(integers(np.uint8, 2, 2, 9) % 2)


@each("length,beams", [(1, None), (1, BEAMS), (3, None), (3, BEAMS)])
def test_a_cache_with_a_stated_length(engine, length, beams):
    mask = i32(normal(4, 5 + length) > -1)
    inputs = *own_heads(4, length), normal(96), mask, None, *caches(4, 9), i32([5]), beams
    attrs = {"num_heads": 2, "unidirectional": 1, "outputs": 4}
    assert_agrees(engine, *with_free_lengths(*node("MultiHeadAttention", *inputs, **attrs)))


@each("form", ["self", "beams", "cross"])
def test_decoder_masked_attention(engine, form):
    q, k, v = own_heads(4, 1)
    attrs = {"num_heads": 2, "output_qk": 1}
    if form == "cross":
        inputs = q, *caches(4, 9), i32(normal(4, 9) > -1)
        attrs["outputs"] = ["y", "", "", "scores"]
    else:
        beams = (i32([2]), BEAMS) if form == "beams" else (None, None)
        masks = i32(normal(4, 6) > -1), normal(1, 2, 1, 6)
        inputs = q, k, v, *masks, *caches(4, 9), i32([5]), *beams, normal(96)
        attrs |= {"past_present_share_buffer": 1, "outputs": 4}
    model, feeds = with_free_lengths(*node("DecoderMaskedMultiHeadAttention", *inputs, **attrs))
    model.graph.output[-1].type.tensor_type.elem_type = TensorProto.FLOAT
    assert_agrees(engine, model, feeds)

"""Greedy and beam search over tiny decoders, in which every input reaches the logits."""

import numpy as np
import onnx.parser
from formats.engines import (
    MICROSOFT,
    Reference,
    assert_agrees,
    assert_close,
    each,
    normal,
    one_node,
)
from onnx import TensorProto, numpy_helper

WORDS, END, PAD = 24, 5, 0
HEADS = "2, t, 4"
CONSTANTS = {
    "words": normal(WORDS, 8),
    "places": normal(32, 8, seed=1),
    "out": normal(8, WORDS) * 1.5,
    "favour": (np.arange(WORDS) == END).astype("f4") * 2,
    "split": np.array([0, 0, 2, 4]),
    "joined": np.array([0, 0, 8]),
    **{f"axis{k}": np.array([k]) for k in range(3)},
    "minus_one": np.array([-1]),
    "far": np.array([99]),
}
SELF = """
    apart = Reshape(x, split)
    new = Transpose<perm = [0, 2, 1, 3]>(apart)
"""
LOGITS = """
    pooled = ReduceMean<axes = [2]>(seen)
    turned = Transpose<perm = [0, 2, 1, 3]>(pooled)
    context = Reshape(turned, joined)
    mixed = Add(context, x)
    bent = Sin(mixed)
    raw = MatMul(bent, out)
    logits = Add(raw, favour)
"""


def graph(text):
    parsed = onnx.parser.parse_graph(text)
    used = {name for node in parsed.node for name in node.input}
    parsed.initializer.extend(
        numpy_helper.from_array(array, name) for name, array in CONSTANTS.items() if name in used
    )
    return parsed


def gpt():
    return graph(f"""
        gpt (int32[b, s] input_ids, int32[b, s] position_ids, int32[b, u] attention_mask,
             float[2, b, {HEADS}] past_0)
        => (float[b, s, {WORDS}] logits, float[2, b, 2, u, 4] present_0) {{
            word = Gather(words, input_ids)
            place = Gather(places, position_ids)
            x = Add(word, place)
            {SELF}
            one = Unsqueeze(new, axis0)
            both = Concat<axis = 0>(one, one)
            present_0 = Concat<axis = 3>(past_0, both)
            keys = ReduceMean<axes = [0], keepdims = 0>(present_0)
            floats = Cast<to = 1>(attention_mask)
            column = Unsqueeze(floats, axis2)
            weights = Unsqueeze(column, axis1)
            seen = Mul(keys, weights)
            {LOGITS}
        }}""")


def caches(stage, kind):
    length = "e" if kind == "cross" else stage[:4]
    return ", ".join(f"float[b, 2, {length}, 4] {stage}_{x}_{kind}_0" for x in ("key", "value"))


DECODING = f"""
    both = Add(present_key_self_0, present_value_self_0)
    seen = Concat<axis = 2>(both, {{0}}_key_cross_0, {{0}}_value_cross_0)
    {LOGITS}
"""


def encoder(form):
    if form == "whisper":
        inputs = "float[b, e, 8] encoder_input_ids"
        body = "encoder_hidden_states = Tanh(encoder_input_ids)"
    else:
        inputs = "int32[b, e] encoder_input_ids, int32[b, e] encoder_attention_mask"
        body = """kept = Add(encoder_input_ids, encoder_attention_mask)
            encoder_hidden_states = Gather(places, kept)"""
    body += """
        heads = Reshape(encoder_hidden_states, split)
        present_key_cross_0 = Transpose<perm = [0, 2, 1, 3]>(heads)
        present_value_cross_0 = Cos(present_key_cross_0)"""
    if form == "t5":
        return graph(f"encoder ({inputs}) => ({caches('present', 'cross')}) {{ {body} }}")
    return graph(f"""
        encoder ({inputs}, int32[b, s] decoder_input_ids)
        => (float[b, s, {WORDS}] logits, float[b, e, 8] encoder_hidden_states,
            {caches("present", "self")}, {caches("present", "cross")}) {{
            {body}
            x = Gather(words, decoder_input_ids)
            {SELF}
            present_key_self_0 = Identity(new)
            present_value_self_0 = Cos(new)
            {DECODING.format("present")}
        }}""")


def decoder(form):
    mask = "" if form == "whisper" else "int32[b, e] encoder_attention_mask,"
    # BART's decoder is given all tokens, and learns its position from their number.
    length, reading = 1, "x = Gather(words, input_ids)"
    if form == "bart":
        length = "s"
        reading = """every = Gather(words, input_ids)
            x = ReduceSum(every, axis1)"""
    return graph(f"""
        decoder (int32[b, {length}] input_ids, {mask}
                 {caches("past", "self")}, {caches("past", "cross")})
        => (float[b, 1, {WORDS}] logits, {caches("present", "self")}) {{
            {reading}
            {SELF}
            value = Cos(new)
            present_key_self_0 = Concat<axis = 2>(past_key_self_0, new)
            present_value_self_0 = Concat<axis = 2>(past_value_self_0, value)
            {DECODING.format("past")}
        }}""")


def i32(*values):
    return np.array(values, np.int32)


def f32(value):
    return np.array([value], np.float32)


def search(op_type, inputs, outputs, **attrs):
    attrs |= {"eos_token_id": END, "pad_token_id": PAD, "domain": MICROSOFT, "fed": range(15)}
    model, feeds = one_node(op_type, *inputs, outputs=outputs, opset=17, free=[0], **attrs)
    model.graph.input[0].type.tensor_type.shape.dim[1].Clear()
    for k, info in enumerate(model.graph.output):
        info.type.tensor_type.elem_type = TensorProto.FLOAT if k else TensorProto.INT32
    for info in model.graph.input:
        if feeds[info.name].shape == (1,):
            info.type.tensor_type.shape.dim[0].dim_value = 1
    return model, feeds


def random_request(rng, batch):
    """Prompts, and the optional inputs and attributes that both searches take."""
    ids = rng.integers(1, WORDS, (batch, 4), dtype=np.int32)
    ids[-1, : rng.integers(3)] = PAD
    masks = [
        (rng.random(shape) < 0.8).astype(np.int32) for shape in (WORDS, (batch, WORDS), ids.shape)
    ]
    options = [x if rng.integers(2) else None for x in (i32(7), f32(1.7), *masks)]
    return ids, options, {"no_repeat_ngram_size": int(rng.integers(4))}


@each("seed", range(3))
def test_greedy_search(engine, seed):
    ids, options, attrs = random_request(np.random.default_rng(seed), 1 + seed % 3)
    assert_agrees(
        engine, *search("GreedySearch", [ids, i32(13), *options], 1, decoder=gpt(), **attrs)
    )


@each("form,seed", [(form, seed) for seed in range(2) for form in ("gpt", "t5", "bart", "whisper")])
def test_beam_search(engine, form, seed):
    """Without early stopping, ONNX Runtime judges a prompt by the scores of its neighbour."""
    rng, early = np.random.default_rng([seed, len(form)]), seed % 2
    ids, (shortest, *options), attrs = random_request(rng, 1 + early)
    beams = int(rng.integers(1, 4))
    counts = i32(beams), i32(rng.integers(beams) + 1), f32(rng.choice([1, 0.6, 2]))
    inputs = [ids, i32(12), i32(0) if shortest is None else shortest, *counts, *options]
    attrs |= {"early_stopping": early, "decoder": gpt() if form == "gpt" else decoder(form)}
    if form != "gpt":
        attrs |= {"encoder": encoder(form), "model_type": 1, "decoder_start_token_id": 6}
    if form == "whisper":
        inputs[0], inputs[-1] = normal(len(ids), 3, 8), None
        inputs += [ids[:, 2:] if seed % 3 else None, i32(early), None, None, f32(0.8)]
        names = "translate", "transcribe", "start_of_lm", "no_timestamps", "beginning_timestamp"
        attrs |= {f"{name}_token_id": 16 + k for k, name in enumerate(names)} | {"model_type": 2}
    op_type = "WhisperBeamSearch" if form == "whisper" else "BeamSearch"
    model, feeds = search(op_type, inputs, 3 - early, **attrs)
    ours, theirs = engine(model)(feeds), Reference(model)(feeds)
    assert_close(ours[:2], theirs[:2])
    for history, expected in zip(ours[2:], theirs[2:], strict=True):
        # Past the last step, ONNX Runtime leaves whatever its memory held.
        steps = np.count_nonzero(history.any((1, 2, 3)))
        assert steps and history.shape == expected.shape
        np.testing.assert_allclose(history[:steps], expected[:steps], rtol=2e-5, atol=2e-5)

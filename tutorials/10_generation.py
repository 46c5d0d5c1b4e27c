"""Generate tokens with a cache of keys and values that is updated in place.

It uses a small decoder with random weights. To run a real one, give it a folder from
`python -m onnxruntime_genai.models.builder -m NAME -o FOLDER -p int4 -e cpu`.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import onnx.parser
from onnx.numpy_helper import from_array

import onnxkiln

CAPACITY, NEW_TOKENS = 4096, 40


def small_decoder():
    """One layer, with the inputs and outputs that ONNX Runtime GenAI's models have."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
        decoder (int64[1, new] input_ids, int64[1, total] attention_mask,
                 float[1, 2, past, 16] past_key, float[1, 2, past, 16] past_value)
             => (float[1, new, 256] logits,
                 float[1, 2, held, 16] present_key, float[1, 2, held, 16] present_value)
            <int32[1] one = {1}>
        {
            count = ReduceSum<keepdims = 0>(attention_mask)
            length = Cast<to = 6>(count)
            last = Sub(length, one)
            qkv = Gather(embedding, input_ids)
            mixed, present_key, present_value =
                com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>
                (qkv, "", "", past_key, past_value, last, length)
            logits = MatMul(mixed, head)
        }""")
    rng = np.random.default_rng(0)
    for name, shape in {"embedding": (256, 128), "head": (64, 256)}.items():
        model.graph.initializer.append(from_array(2 * rng.standard_normal(shape, "f"), name))
    return model.SerializeToString()


if len(sys.argv) > 1:
    from tokenizers import Tokenizer

    folder = Path(sys.argv[1])
    model, tokenizer = folder / "model.onnx", Tokenizer.from_file(str(folder / "tokenizer.json"))
    config = json.loads((folder / "genai_config.json").read_text())
    head_size = config["model"]["decoder"]["head_size"]
    prompt, show = tokenizer.encode("A kiln is").ids, tokenizer.decode
else:
    model, head_size, prompt, show = small_decoder(), 16, list(b"A kiln is"), str

session = onnxkiln.InferenceSession(model)
pasts = [port for port in session.get_inputs() if "past" in port.name]
presents = [port for port in session.get_outputs() if "present" in port.name]


def step_inputs(tokens, seen):
    """Only the tokens that the model has not yet seen go in. The mask tells it the whole length."""
    mask = np.ones((1, len(tokens)), np.int64)
    return {"input_ids": np.array([tokens[seen:]]), "attention_mask": mask}


def with_growing_cache():
    """Each run returns new caches, one token longer, so each token copies all before it."""
    tokens, seen = list(prompt), 0
    caches = [np.zeros((1, past.shape[1], 0, head_size), np.float32) for past in pasts]
    for _ in range(NEW_TOKENS):
        feed = step_inputs(tokens, seen) | {past.name: x for past, x in zip(pasts, caches)}
        logits, *caches = session.run(None, feed)
        tokens, seen = [*tokens, int(logits[0, -1].argmax())], len(tokens)
    return tokens


def with_shared_cache():
    """One buffer is both a past and its present, so each token writes only its own row."""
    binding = session.io_binding()
    binding.bind_output("logits")
    for past, present in zip(pasts, presents):
        shape = (1, past.shape[1], CAPACITY, head_size)
        cache = onnxkiln.OrtValue.ortvalue_from_shape_and_type(shape, np.float32)
        binding.bind_ortvalue_input(past.name, cache)
        binding.bind_ortvalue_output(present.name, cache)
    tokens, seen = list(prompt), 0
    for _ in range(NEW_TOKENS):
        for name, array in step_inputs(tokens, seen).items():
            binding.bind_cpu_input(name, array)
        session.run_with_iobinding(binding)
        logits = binding.get_outputs()[0].numpy()
        tokens, seen = [*tokens, int(logits[0, -1].argmax())], len(tokens)
    return tokens


results = []
for generate in (with_growing_cache, with_shared_cache):
    start = time.perf_counter()
    results.append(generate())
    print(f"{generate.__name__}: {(time.perf_counter() - start) / NEW_TOKENS * 1e3:.3f} ms a token")
assert results[0] == results[1]
print(show(results[1]))

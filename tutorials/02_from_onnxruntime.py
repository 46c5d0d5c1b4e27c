"""Move a Hugging Face sentence embedder from ONNX Runtime to onnxkiln: only the import changes.

It downloads 90 MB. Run it with `uv run --group long-tests tutorials/02_from_onnxruntime.py`.
"""

import os
import time
import timeit

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

import onnxkiln

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "How do I bake bread?",
    "The train to Lisbon leaves at noon.",
    "Knead the dough, let it rise, and put it in a hot oven.",
    "Compilers turn programs into machine code.",
]

model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
encoded = tokenizer.compile().encode_batch(SENTENCES, padding=Padding())
feeds = {
    "input_ids": np.array([row.ids for row in encoded], np.int64),
    "attention_mask": np.array([row.attention_mask for row in encoded], np.int64),
    "token_type_ids": np.array([row.type_ids for row in encoded], np.int64),
}


def embed(ort):
    """Code as it was written for ONNX Runtime."""
    start = time.perf_counter()
    session = ort.InferenceSession(model, providers=["CPUExecutionProvider"])
    opening = time.perf_counter() - start
    (hidden,) = session.run(["last_hidden_state"], feeds)
    running = min(timeit.repeat(lambda: session.run(None, feeds), number=1, repeat=30))
    print(f"{ort.__name__:12} opens in {opening:6.3f} s and runs in {running * 1e3:.1f} ms")
    summed = (hidden * feeds["attention_mask"][..., None]).sum(axis=1)
    return summed / np.linalg.norm(summed, axis=1, keepdims=True)


expected = embed(onnxruntime)
embed(onnxkiln)  # The first session of a model compiles it.
embeddings = embed(onnxkiln)  # Later ones, in any process, find it in the cache.

np.testing.assert_allclose(embeddings, expected, atol=1e-5)
print(f"\nThe embeddings agree. Similarity to {SENTENCES[0]!r}:")
for sentence, similarity in zip(SENTENCES[1:], embeddings[1:] @ embeddings[0]):
    print(f"  {similarity:5.2f}  {sentence}")

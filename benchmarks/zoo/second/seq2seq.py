"""An encoder-decoder's decoder, with its first and later steps merged under one If."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.zoo.cases import Cases, Feeds
from benchmarks.zoo.exporting import BATCH_SEQ, export, seeded_torch
from benchmarks.zoo.second.text import VOCABULARY, random_tokens

LAYERS, HEADS, HEAD_SIZE, WIDTH = 3, 6, 64, 384
SLOTS = [
    f"{layer}.{side}.{kind}"
    for layer in range(LAYERS)
    for side in ("decoder", "encoder")
    for kind in ("key", "value")
]


def merge_under_if(cached: Any, uncached: Any) -> Any:
    """One model that picks a branch by `use_cache_branch` and holds each weight once."""
    from onnx import TensorProto, compose, helper

    weights: dict[str, Any] = {}
    inputs = {value.name: value for m in (cached, uncached) for value in m.graph.input}
    branches = {}
    for side, model in (("then_branch", cached), ("else_branch", uncached)):
        graph = compose.add_prefix_graph(model.graph, f"{side}/", rename_inputs=False)
        shared = {}
        for weight in graph.initializer:
            digest = hashlib.sha256(weight.raw_data).hexdigest() + str(weight.dims)
            shared[weight.name] = weights.setdefault(digest, weight).name
        for node in graph.node:
            node.input[:] = [shared.get(name, name) for name in node.input]
        branches[side] = helper.make_graph(graph.node, side, [], graph.output)
    switch = helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1])
    outputs = uncached.graph.output
    node = helper.make_node("If", [switch.name], [value.name for value in outputs], **branches)
    graph = helper.make_graph(
        [node], "merged", [*inputs.values(), switch], outputs, weights.values()
    )
    return helper.make_model(graph, opset_imports=cached.opset_import, ir_version=cached.ir_version)


def t5_merged(path: Path) -> Cases:
    """A small T5 decoder with random weights, laid out as Optimum's `decoder_model_merged`."""
    torch = seeded_torch()
    import onnx
    from transformers import DynamicCache, EncoderDecoderCache, T5Config, T5ForConditionalGeneration

    config = T5Config(
        vocab_size=VOCABULARY,
        d_model=WIDTH,
        d_kv=HEAD_SIZE,
        d_ff=1024,
        num_layers=LAYERS,
        num_heads=HEADS,
        feed_forward_proj="gated-gelu",
        attn_implementation="eager",
    )
    model = T5ForConditionalGeneration(config).eval()
    pasts = [f"past_key_values.{slot}" for slot in SLOTS]
    presents = [f"present.{slot}" for slot in SLOTS]

    def step(model: Any, ids: Any, encoded: Any, mask: Any, *past: Any) -> tuple[Any, ...]:
        sides = DynamicCache(), DynamicCache()
        for at in range(0, len(past), 2):
            side, layer = sides[at // 2 % 2], at // 4
            side.update(past[at][:, :, :0], past[at + 1][:, :, :0], layer)
            side.layers[layer].keys, side.layers[layer].values = past[at : at + 2]
        # Explicit additive masks, so that tracing cannot bake in the example's lengths.
        seen = past[0].shape[2] if past else 0
        keys = torch.arange(seen + ids.shape[1])
        lowest = torch.finfo(torch.float32).min
        hidden = model.decoder(
            ids,
            attention_mask=torch.where(keys <= keys[seen:, None], 0.0, lowest)[None, None],
            encoder_hidden_states=encoded,
            encoder_attention_mask=torch.where(mask[:, None, None] > 0, 0.0, lowest),
            past_key_values=EncoderDecoderCache(*sides),
            use_cache=True,
        )[0]
        layers = [side.layers[layer] for layer in range(LAYERS) for side in sides]
        return model.lm_head(hidden), *(t for layer in layers for t in (layer.keys, layer.values))

    def first_step(batch: int, length: int) -> Feeds:
        return {
            "input_ids": random_tokens(batch, length)["input_ids"],
            "encoder_hidden_states": np.random.default_rng(0).standard_normal(
                (batch, 37, WIDTH), np.float32
            ),
            "encoder_attention_mask": random_tokens(batch, 37)["attention_mask"],
        }

    def later_step(batch: int, seen: int) -> Feeds:
        with torch.no_grad():
            _, *cache = step(model, *map(torch.from_numpy, first_step(batch, seen).values()))
        arrays = [tensor.contiguous().numpy() for tensor in cache]
        return {**first_step(batch, 1), **dict(zip(pasts, arrays, strict=True))}

    source = {0: "batch", 1: "source"}
    axes = {
        **dict.fromkeys(["input_ids", "logits"], BATCH_SEQ),
        **dict.fromkeys(["encoder_hidden_states", "encoder_attention_mask"], source),
        **{name: {0: "batch", 2: "source" if "encoder" in name else "past"} for name in pasts},
        **{name: {0: "batch", 2: "source" if "encoder" in name else "total"} for name in presents},
    }
    halves = []
    for example in (later_step(3, 5), first_step(3, 2)):
        export(path, model, example, ["logits", *presents], axes, dynamo=False, opset=14, call=step)
        halves.append(onnx.load(path))
    onnx.save(merge_under_if(*halves), path)
    empty = dict.fromkeys(pasts, np.zeros((3, HEADS, 0, HEAD_SIZE), np.float32))
    return {
        "b3-first": {**first_step(3, 1), **empty, "use_cache_branch": np.array([False])},
        "b3-cached": {**later_step(3, 19), "use_cache_branch": np.array([True])},
    }

"""Exporting PyTorch models as their users do."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.zoo.cases import Array, Cases, Feeds
from benchmarks.zoo.inputs import images

Axes = Mapping[str, Mapping[int, str]]

BATCH = {0: "batch"}

BATCH_SEQ = {0: "batch", 1: "sequence"}


def seeded_torch() -> Any:
    import torch

    torch.manual_seed(0)
    return torch


def export(
    path: Path,
    model: Any,
    example: Feeds,
    outputs: Sequence[str],
    axes: Axes,
    *,
    dynamo: bool,
    opset: int,
    call: Callable[..., Any] | None = None,
) -> None:
    """Export `call(model, *example)` (by default `model(*example)`) as one self-contained file.

    The dynamo exporter fixes any axis whose example size is 0 or 1, so use larger examples.
    """
    import onnx
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *args: Any) -> Any:
            return call(self.model, *args) if call else self.model(*args)

    options: dict[str, Any] = {"dynamic_axes": {k: dict(v) for k, v in axes.items()}}
    if dynamo:
        shapes = tuple(dict(axes.get(name, {})) for name in example)
        options = {"dynamic_shapes": (shapes,) if axes else None, "external_data": False}
    with torch.no_grad():
        torch.onnx.export(
            Wrapper().eval(),
            tuple(torch.from_numpy(value) for value in example.values()),
            str(path),
            input_names=list(example),
            output_names=list(outputs),
            opset_version=opset,
            dynamo=dynamo,
            verbose=False,
            **options,
        )
    if dynamo:  # Stack traces hold local paths, which would make each build's bytes differ.
        proto = onnx.load(path)
        for node in proto.graph.node:
            del node.metadata_props[:]
        onnx.save(proto, path)


def randomise(model: Any, size: int) -> Any:
    """Give an image model random weights under which activations keep a healthy scale."""
    torch = seeded_torch()
    nn = torch.nn
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        elif isinstance(layer, nn.BatchNorm2d | nn.LayerNorm):
            nn.init.uniform_(layer.weight, 0.5, 1.0)
        else:
            continue
        if layer.bias is not None:
            # A positive shift keeps a deep random ReLU network from amplifying rounding error.
            nn.init.normal_(layer.bias, 0.5 if isinstance(layer, nn.BatchNorm2d) else 0.0, 0.1)
    model.eval()
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum = None
        norm.train()
    with torch.no_grad():
        for seed in range(100, 102) if norms else ():
            model(torch.from_numpy(images(8, size, size, seed)))
    return model.eval()


def pretrained_decoder(repo: str) -> Any:
    from transformers import AutoModelForCausalLM

    options = {"attn_implementation": "eager", "dtype": seeded_torch().float32}
    return AutoModelForCausalLM.from_pretrained(repo, **options).eval()


def logits(model: Any, *args: Any) -> Any:
    return model(*args).logits


def classifier(path: Path, model: Any, *, dynamo: bool, opset: int, dynamic: bool = True) -> Cases:
    """Export a `transformers` classifier of 224x224 images."""
    example = {"pixel_values": images(2 if dynamic else 1, 224, 224)}
    axes = {"pixel_values": BATCH, "logits": BATCH} if dynamic else {}
    export(path, model, example, ["logits"], axes, dynamo=dynamo, opset=opset, call=logits)
    return {"b1": {"pixel_values": images(1, 224, 224)}}


def decoder(
    path: Path, model: Any, text: Array, cases: Mapping[str, tuple[int, int]], *, opset: int
) -> Cases:
    """Export a causal language model that takes and returns its key/value cache.

    Each case is a count of cached tokens and a count of new ones, taken from the row `text`.
    """
    torch = seeded_torch()
    from transformers import DynamicCache

    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = config.hidden_size // config.num_attention_heads
    slots = [f"{i}.{kind}" for i in range(config.num_hidden_layers) for kind in ("key", "value")]
    pasts = [f"past_key_values.{slot}" for slot in slots]
    presents = [f"present.{slot}" for slot in slots]

    def step(model: Any, ids: Any, mask: Any, positions: Any, *past: Any) -> tuple[Any, ...]:
        cache = DynamicCache()
        for index in range(config.num_hidden_layers):
            cache.update(past[2 * index][:, :, :0], past[2 * index + 1][:, :, :0], index)
            cache.layers[index].keys, cache.layers[index].values = past[2 * index : 2 * index + 2]
        # An explicit additive mask, so that tracing cannot bake in the example's lengths.
        visible = (torch.arange(mask.shape[1]) <= positions[:, :, None]) & (mask[:, None] > 0)
        bias = torch.where(visible[:, None], 0.0, torch.finfo(torch.float32).min)
        out = model(ids, attention_mask=bias, position_ids=positions, past_key_values=cache)
        return out.logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))

    def feeds(past: int, new: int) -> Feeds:
        cache = [np.zeros((1, heads, 0, width), np.float32) for _ in slots]
        if past:
            with torch.no_grad():
                _, *filled = step(model, *map(torch.from_numpy, feeds(0, past).values()))
            cache = [tensor.contiguous().numpy() for tensor in filled]
        return {
            "input_ids": text[:, past : past + new],
            "attention_mask": np.ones((1, past + new), np.int64),
            "position_ids": np.arange(past, past + new, dtype=np.int64)[None],
            **dict(zip(pasts, cache, strict=True)),
        }

    axes = {
        **dict.fromkeys(["input_ids", "position_ids", "logits"], BATCH_SEQ),
        "attention_mask": {0: "batch", 1: "total"},
        **{name: {0: "batch", 2: "past"} for name in pasts},
        **{name: {0: "batch", 2: "total"} for name in presents},
    }
    example = {name: value.repeat(2, axis=0) for name, value in feeds(7, 5).items()}
    export(path, model, example, ["logits", *presents], axes, dynamo=False, opset=opset, call=step)
    return {name: feeds(past, new) for name, (past, new) in cases.items()}

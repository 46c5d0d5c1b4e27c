"""Encoders for batches with padding. Those whose name ends in `embedder` output every position."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.zoo.cases import Builder, Cases, Feeds, ensure
from benchmarks.zoo.exporting import BATCH_SEQ, export, seeded_torch
from benchmarks.zoo.fetch import download

LAYERS = 3  # Of the base-sized models, whose layers are all alike.
LENGTH, REAL_SHARE = 128, 0.4


def batch(lengths: list[int], names: tuple[str, ...]) -> Feeds:
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.where(mask, np.random.default_rng(0).integers(1000, 20000, mask.shape), 1)
    return dict(zip(names, (ids, mask, np.zeros_like(ids))))


def cases(*, type_ids: bool = False) -> Cases:
    """One batch with the long tail of lengths that real texts have, and three with no padding."""
    names = ("input_ids", "attention_mask", "token_type_ids")[: 2 + type_ids]
    shares = np.random.default_rng(0).lognormal(0, 0.5, 31)
    others = shares / shares.sum() * (32 * REAL_SHARE - 1) * LENGTH
    lengths = {"padded": [LENGTH, *others.round().clip(4, LENGTH).astype(int)]}
    lengths |= {"full8x128": [LENGTH] * 8, "full1x128": [LENGTH], "full1x16": [16]}
    return {case: batch(each, names) for case, each in lengths.items()}


def encoder(path: Path, model: Any, *, dynamo: bool) -> Cases:
    example = batch([37, 20, 9], ("input_ids", "attention_mask"))
    first_output = lambda model, ids, mask: model(input_ids=ids, attention_mask=mask)[0]
    axes = dict.fromkeys(example, BATCH_SEQ)
    export(path, model.eval(), example, ["y"], axes, dynamo=dynamo, opset=18, call=first_output)
    return cases()


def classifier(repo: str, *, dynamo: bool, **options: Any) -> Builder:
    def build(path: Path) -> Cases:
        seeded_torch()
        from transformers import AutoModelForSequenceClassification

        model = AutoModelForSequenceClassification.from_pretrained(repo, **options)
        return encoder(path, model, dynamo=dynamo)

    return build


def minilm_embedder(path: Path) -> Cases:
    shutil.copyfile(download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    return cases(type_ids=True)


def fused_embedder(path: Path) -> Cases:
    """MiniLM as ONNX Runtime's optimiser fuses it, whose `Attention` masks with -10000."""
    from onnxruntime.transformers.optimizer import optimize_model

    source = ensure("minilm-embedder", minilm_embedder, path.parents[1])
    optimize_model(str(source), "bert", 12, 384, opt_level=0).save_model_to_file(str(path))
    return cases(type_ids=True)


def mpnet_embedder(path: Path) -> Cases:
    from transformers import AutoModel

    repo = "sentence-transformers/all-mpnet-base-v2"
    return encoder(path, AutoModel.from_pretrained(repo, num_hidden_layers=LAYERS), dynamo=False)


def modernbert_embedder(path: Path) -> Cases:
    """With random weights."""
    seeded_torch()
    from transformers import ModernBertConfig, ModernBertModel

    return encoder(path, ModernBertModel(ModernBertConfig(num_hidden_layers=LAYERS)), dynamo=True)


def deberta_reranker(path: Path) -> Cases:
    """Shaped as DeBERTa-v3-base, with random weights."""
    seeded_torch()
    from transformers import DebertaV2Config, DebertaV2ForSequenceClassification

    sizes = {"hidden_size": 768, "pooler_hidden_size": 768, "intermediate_size": 3072}
    config = DebertaV2Config(
        **sizes,
        vocab_size=20000,
        num_hidden_layers=LAYERS,
        num_attention_heads=12,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
        position_biased_input=False,
    )
    return encoder(path, DebertaV2ForSequenceClassification(config), dynamo=False)


MODELS: dict[str, Builder] = {
    "marco-reranker": classifier(
        "cross-encoder/ms-marco-MiniLM-L6-v2", dynamo=False, attn_implementation="eager"
    ),
    "distilbert-classifier": classifier(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", dynamo=True
    ),
    "roberta-classifier": classifier(
        "FacebookAI/roberta-base", dynamo=False, num_hidden_layers=LAYERS
    ),
    "deberta-reranker": deberta_reranker,
    "minilm-embedder": minilm_embedder,
    "fused-embedder": fused_embedder,
    "mpnet-embedder": mpnet_embedder,
    "modernbert-embedder": modernbert_embedder,
}

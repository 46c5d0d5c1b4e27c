"""Text models."""

import shutil
from pathlib import Path
from typing import Any

from benchmarks.zoo.cases import Cases
from benchmarks.zoo.exporting import (
    BATCH_SEQ,
    decoder,
    export,
    logits,
    pretrained_decoder,
    seeded_torch,
)
from benchmarks.zoo.fetch import download
from benchmarks.zoo.inputs import tokens


def minilm(path: Path, filename: str = "onnx/model.onnx") -> Cases:
    repo = "Xenova/all-MiniLM-L6-v2"
    shutil.copyfile(download(repo, filename), path)
    shapes = [(1, 16), (1, 128), (8, 64)]
    return {f"b{b}s{s}": tokens(repo, b, s, type_ids=True) for b, s in shapes}


def minilm_int8(path: Path) -> Cases:
    return minilm(path, "onnx/model_quantized.onnx")


def distilbert(path: Path) -> Cases:
    from transformers import AutoModelForSequenceClassification

    repo = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = AutoModelForSequenceClassification.from_pretrained(repo)
    vocabulary = "distilbert/distilbert-base-uncased"  # The same, and it has a tokenizer.json.
    cases = {f"b{b}s{s}": tokens(vocabulary, b, s) for b, s in [(1, 128), (4, 32)]}
    axes = {"input_ids": BATCH_SEQ, "attention_mask": BATCH_SEQ}
    export(path, model, cases["b4s32"], ["logits"], axes, dynamo=True, opset=18, call=logits)
    return cases


def gpt2_decode(path: Path) -> Cases:
    repo = "distilbert/distilgpt2"
    text = tokens(repo, 1, 129)["input_ids"]
    cases = {"prefill64": (0, 64), "decode128": (128, 1)}
    return decoder(path, pretrained_decoder(repo), text, cases, opset=17)


def lstm(path: Path) -> Cases:
    nn = seeded_torch().nn
    recurrent = nn.LSTM(128, 256, num_layers=2, bidirectional=True, batch_first=True)
    model = nn.ModuleList([nn.Embedding(30522, 128), recurrent, nn.Linear(512, 17)])

    def forward(parts: Any, ids: Any) -> Any:
        return parts[2](parts[1](parts[0](ids))[0]).log_softmax(-1)

    cases = {
        f"b{b}s{s}": {"input_ids": tokens("Xenova/all-MiniLM-L6-v2", b, s)["input_ids"]}
        for b, s in [(1, 64), (8, 32)]
    }
    axes = {"input_ids": BATCH_SEQ, "tags": BATCH_SEQ}
    export(path, model, cases["b1s64"], ["tags"], axes, dynamo=False, opset=17, call=forward)
    return cases

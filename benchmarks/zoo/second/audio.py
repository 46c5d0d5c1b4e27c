"""Speech models with random weights."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.zoo.cases import Cases
from benchmarks.zoo.exporting import BATCH_SEQ, export, logits, seeded_torch
from benchmarks.zoo.inputs import speech


def wav2vec2(path: Path) -> Cases:
    """A narrow wav2vec 2.0: strided 1-D convolutions, a grouped one of 128 taps, a transformer."""
    seeded_torch()
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    config = Wav2Vec2Config(
        hidden_size=320,
        num_hidden_layers=4,
        num_attention_heads=5,
        intermediate_size=1280,
        conv_dim=[200] * 7,
        attn_implementation="eager",
    )
    case = {"input_values": speech(37000)[None]}
    axes = {"input_values": {0: "batch", 1: "samples"}, "logits": {0: "batch", 1: "frames"}}
    model = Wav2Vec2ForCTC(config).eval()
    export(path, model, case, ["logits"], axes, dynamo=False, opset=14, call=logits)
    return {"b1-37000": case}


def gru(path: Path) -> Cases:
    """A noise suppressor that maps 161 spectral bins to gains through two GRU layers."""
    nn = seeded_torch().nn
    recurrent = nn.GRU(200, 200, num_layers=2, batch_first=True)
    model = nn.ModuleList([nn.Linear(161, 200), recurrent, nn.Linear(200, 161)])

    def forward(parts: Any, spectra: Any) -> Any:
        return parts[2](parts[1](parts[0](spectra).relu())[0]).sigmoid()

    def spectra(batch: int, frames: int) -> Any:
        audio = np.stack([speech(320 * frames, seed) for seed in range(batch)])
        bins = np.abs(np.fft.rfft(audio.reshape(batch, frames, 320)))
        return np.log10(bins + 1e-3).astype(np.float32)

    cases = {f"b{b}s{s}": {"spectra": spectra(b, s)} for b, s in [(3, 37), (1, 1000)]}
    axes = {"spectra": BATCH_SEQ, "gains": BATCH_SEQ}
    export(path, model, cases["b3s37"], ["gains"], axes, dynamo=False, opset=14, call=forward)
    return cases

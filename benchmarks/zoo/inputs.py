"""Seeded images, speech and text."""

import numpy as np

from benchmarks.zoo.cases import Array, Feeds
from benchmarks.zoo.fetch import download

PROSE = (
    "The harbour was quiet when the first boats came in. Nobody on the pier had expected such "
    "a wonderful catch, least of all Maria Keller, who had moved from Hamburg to Lisbon only a "
    "year before. She counted the crates twice and wrote the total in a small green notebook. "
    "By noon the market was crowded, prices had fallen, and the cooks from the old town were "
    "arguing about sardines. A storm was forecast for the evening, so the crews mended their "
    "nets in a hurry and tied everything down. It was a dull, miserable night, and the rain did "
    "not stop until four. In the morning an engineer from Siemens came to look at the broken "
    "crane. He said that the motor could be repaired within a week, provided that the parts "
    "arrived on time. They did not, of course, and for the rest of the month every crate was "
    "carried up the steps by hand."
)


def images(batch: int, height: int, width: int, seed: int = 0) -> Array:
    """Normalised NCHW images with a photograph's falling spectrum and a few hard edges."""
    rng = np.random.default_rng(seed)
    radius = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    spectrum = np.fft.rfft2(rng.standard_normal((batch, 4, height, width)))
    fields = np.fft.irfft2(spectrum / (radius + 0.005) ** 1.5, (height, width))
    fields /= fields.std(axis=(2, 3), keepdims=True)
    pixels = 0.45 + 0.18 * fields[:, :1] + 0.08 * fields[:, 1:]
    rows, cols = np.ogrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    for image in pixels:
        for y, x, size in rng.random((5, 3)):
            disc = np.hypot(rows - y, cols - x) < 0.05 + 0.2 * size
            image += disc * rng.uniform(-0.25, 0.25, (3, 1, 1))
    return ((pixels.clip(0, 1) - 0.45) / 0.225).astype(np.float32)


def speech(samples: int, seed: int = 0) -> Array:
    """A 16 kHz voice-like signal: gliding harmonics under moving formants, in syllables."""
    rng = np.random.default_rng(seed)
    t = np.arange(samples) / 16000
    pitch = rng.uniform(100, 180) * (1 + 0.15 * np.sin(2 * np.pi * 1.3 * t))
    phase = 2 * np.pi * np.cumsum(pitch) / 16000
    formants = (550 + 200 * np.sin(11 * t), 1500 + 450 * np.cos(7 * t), 2600)
    wave = np.zeros(samples)
    for k in range(1, 30):
        gain = sum(1 / (1 + ((k * pitch - f) / 90) ** 2) for f in formants)
        wave += gain * np.sin(k * phase) / k
    wave *= 0.5 * np.sin(2 * np.pi * 1.8 * t) ** 2 / np.abs(wave).max()
    return (wave + 0.002 * rng.standard_normal(samples)).astype(np.float32)


def tokens(repo: str, batch: int, length: int, *, type_ids: bool = False) -> Feeds:
    """Tokenised prose. The first row is full; later rows are shorter and padded."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(download(repo, "tokenizer.json"))
    tokenizer.no_padding()
    sentences = PROSE.split(". ")
    ids = np.zeros((batch, length), np.int64)
    mask = np.zeros_like(ids)
    for row in range(batch):
        tokenizer.enable_truncation(length - row * length // (batch + 1))
        encoded = tokenizer.encode(". ".join(sentences[row:] + sentences)).ids
        ids[row, : len(encoded)] = encoded
        mask[row, : len(encoded)] = 1
    feeds = {"input_ids": ids, "attention_mask": mask}
    if type_ids:
        feeds["token_type_ids"] = np.zeros_like(ids)
    return feeds

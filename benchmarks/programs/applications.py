"""Applications that bring or download their own models."""

import numpy as np

from . import TEXTS

SAMPLE_RATE = 16000


def hum(seconds):
    """Syllables of a voice with many harmonics, and pauses between them."""
    time = np.arange(512 * (seconds * SAMPLE_RATE // 512)) / SAMPLE_RATE
    phase = 2 * np.pi * (130 * time + 4 * np.sin(5 * time))
    voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 20))
    return np.float32(0.2 * voice * np.maximum(np.sin(9 * time), 0))


def piper(folder):
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    model, _ = (hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json"))
    voice, steady = PiperVoice.load(model), SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    return lambda: [chunk.audio_float_array for chunk in voice.synthesize(" ".join(TEXTS), steady)]


def fastembed(folder):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from huggingface_hub import snapshot_download

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
    files = snapshot_download(name, allow_patterns=["*.json", "onnx/model.onnx"])
    embedder = TextEmbedding(name, specific_model_path=files)
    return lambda: list(embedder.embed(8 * TEXTS))


def magika(folder):
    from magika import Magika

    classifier = Magika()
    files = [
        b"import sys\n\ndef main(name):\n    print(name, file=sys.stderr)\n",
        b'#include <stdio.h>\nint main(void) { return puts("kiln") < 0; }\n',
        " ".join(TEXTS).encode(),
    ]
    return lambda: [classifier.identify_bytes(content).score for content in files]


def faster_whisper(folder):
    """Its detector of speech. CTranslate2 runs the rest."""
    from faster_whisper.vad import get_vad_model

    detector, audio = get_vad_model(), hum(30)
    return lambda: [detector(audio)]


def silero_vad(folder):
    import torch
    from silero_vad import load_silero_vad

    detector, audio = load_silero_vad(onnx=True), torch.from_numpy(hum(10))
    return lambda: [detector.audio_forward(audio, SAMPLE_RATE)]


def rapidocr(folder):
    from PIL import Image, ImageDraw
    from rapidocr import RapidOCR

    page = Image.new("RGB", (800, 400), "white")
    ImageDraw.Draw(page).text((20, 20), "\n".join(3 * TEXTS), "black", spacing=24, font_size=32)
    reader = RapidOCR(params={"Global.log_level": "error"})

    def read():
        found = reader(page)
        return [[text.strip() in TEXTS for text in found.txts], found.scores]

    return read


def kokoro_onnx(folder):
    """Its vocoder is too chaotic to compare sample by sample, so this gives only the length."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from kokoro_onnx import Kokoro

    style = np.float32(0.1 * np.random.default_rng(0).normal(size=(1, 1, 256)))
    np.savez(voices := folder / "voices.npz", seeded=style.repeat(510, axis=0))
    model = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    speaker = Kokoro.from_session(onnxruntime.InferenceSession(model), str(voices))
    return lambda: [np.isfinite(speaker.create(TEXTS[0], "seeded", trim=False)[0]).sum()]

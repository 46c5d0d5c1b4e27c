"""Runs a published program on one engine, and saves its output.

Usage: real_programs.py PROGRAM ENGINE PACKAGES OUTPUT.npy
"""

import os
import sys

import numpy as np

TEXTS = ["A kiln turns clay into something that lasts.", "Compile once, and run it anywhere."]


def piper():
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    model, _ = (hf_hub_download("rhasspy/piper-voices", voice + end) for end in ("", ".json"))
    steady = SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    chunks = PiperVoice.load(model).synthesize(" ".join(TEXTS), steady)
    return np.concatenate([chunk.audio_float_array for chunk in chunks])


def fastembed():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from huggingface_hub import snapshot_download

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
    folder = snapshot_download(name, allow_patterns=["*.json", "onnx/model.onnx"])
    return np.array(list(TextEmbedding(name, specific_model_path=folder).embed(TEXTS)))


if __name__ == "__main__":
    program, engine, packages, output = sys.argv[1:]
    os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    sys.path.append(packages)
    if engine == "onnxkiln":
        import onnxkiln

        onnxkiln.install_as_onnxruntime()
    np.save(output, globals()[program]())
    assert sys.modules["onnxruntime"].InferenceSession.__module__.startswith(engine)

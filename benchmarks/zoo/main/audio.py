"""Speech models."""

import json
import shutil
from pathlib import Path

import numpy as np

from benchmarks.zoo.cases import Cases, Feeds, reference
from benchmarks.zoo.exporting import BATCH, export
from benchmarks.zoo.fetch import download, from_wheel
from benchmarks.zoo.inputs import speech


def whisper_encoder(path: Path) -> Cases:
    from transformers import WhisperFeatureExtractor, WhisperModel

    repo = "openai/whisper-tiny"
    model = WhisperModel.from_pretrained(repo).encoder
    extractor = WhisperFeatureExtractor.from_pretrained(repo)
    features = extractor(speech(160000), sampling_rate=16000, return_tensors="np").input_features
    case = {"input_features": features}
    axes = {"input_features": BATCH, "hidden": BATCH}
    export(path, model, case, ["hidden"], axes, dynamo=False, opset=14, call=lambda m, x: m(x)[0])
    return {"b1": case}


def piper(path: Path) -> Cases:
    repo, voice = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    shutil.copyfile(download(repo, voice), path)
    table = json.loads(Path(download(repo, f"{voice}.json")).read_bytes())["phoneme_id_map"]

    def feeds(phonemes: str) -> Feeds:
        ids = [i for symbol in f"^{'_'.join(['', *phonemes, ''])}$" for i in table[symbol]]
        return {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            "scales": np.array([0, 1, 0], np.float32),  # Noise, length, duration noise.
        }

    short = "həlˈoʊ wˈɜːld."  # noqa: RUF001
    sentence = "ðə hˈɑːɹbɚ wʌz kwˈaɪət wɛn ðə fˈɜːst bˈoʊts kˈeɪm ˈɪn."  # noqa: RUF001
    return {"short": feeds(short), "sentence": feeds(sentence)}


def silero_vad(path: Path) -> Cases:
    from_wheel("silero-vad==6.3", "silero_vad/data/silero_vad.onnx", path)
    runner = reference(path)

    def feeds(batch: int, rate: int) -> Feeds:
        """The fifth chunk of a stream (with its leading context), and the state so far."""
        audio = np.stack([speech(16000, seed)[:: 16000 // rate] for seed in range(batch)])
        hop, state = rate * 32 // 1000, np.zeros((2, batch, 128), np.float32)
        for start in range(0, 5 * hop, hop):
            chunk = audio[:, start : start + hop + hop // 8].copy()
            case = {"input": chunk, "state": state, "sr": np.array(rate, np.int64)}
            _, state = runner.run(None, case)
        return case

    return {"b1-16k": feeds(1, 16000), "b4-8k": feeds(4, 8000)}

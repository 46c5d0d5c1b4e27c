"""The models that the default schedules were developed on."""

from benchmarks.zoo.cases import Builder
from benchmarks.zoo.main import audio, tabular, text, vision

MODELS: dict[str, Builder] = {
    "minilm": text.minilm,
    "minilm-int8": text.minilm_int8,
    "resnet18": vision.resnet18,
    "resnet50": vision.resnet50,
    "resnet50-qdq": vision.resnet50_qdq,
    "mobilenetv2": vision.mobilenetv2,
    "efficientnet-b0": vision.efficientnet_b0,
    "convnext-tiny": vision.convnext_tiny,
    "unet": vision.unet,
    "vit": vision.vit,
    "distilbert": text.distilbert,
    "gpt2-decode": text.gpt2_decode,
    "whisper-encoder": audio.whisper_encoder,
    "lstm": text.lstm,
    "mlp": tabular.mlp,
    "piper": audio.piper,
    "silero-vad": audio.silero_vad,
}

"""The ratio to the faster peer that each case of the main zoo aims for, on two threads."""

TARGETS = {
    "convnext-tiny": {"b1": 1.25},
    "distilbert": {"b1s128": 1.17, "b4s32": 1.17},
    "efficientnet-b0": {"b1": 1.8},
    "gpt2-decode": {"decode128": 1.25, "prefill64": 1.12},
    "lstm": {"b1s64": 1.8, "b8s32": 1.12},
    "minilm": {"b1s16": 1.5, "b1s128": 1.22, "b8s64": 1.15},
    "minilm-int8": {"b1s16": 1.5, "b1s128": 1.1, "b8s64": 1.15},
    "mlp": {"b1": 1.6, "b256": 2.5},
    "mobilenetv2": {"b1": 1.6},
    "piper": {"sentence": 1.7, "short": 1.7},
    "resnet18": {"b1": 2.0, "b8": 2.3},
    "resnet50": {"b1": 1.4},
    "resnet50-qdq": {"b1": 0.9},
    "silero-vad": {"b1-16k": 2.2, "b4-8k": 2.2},
    "unet": {"b1": 2.5},
    "vit": {"b1": 1.25},
    "whisper-encoder": {"b1": 1.18},
}

"""Optimum and sentence-transformers. A model is exported into `folder` on first use.

In a folder named `tiny`, the models have their real architectures, but few and random weights.
"""

from functools import partial

from . import TEXTS
from .applications import SAMPLE_RATE, hum

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GPT2, T5, WHISPER = "distilbert/distilgpt2", "google-t5/t5-small", "openai/whisper-tiny"
NEW_TOKENS = 24

_WHISPER_HALF = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
TINY = {
    MINILM: {"num_hidden_layers": 1, "hidden_size": 48, "intermediate_size": 32},
    DISTILBERT: {"n_layers": 1, "dim": 48, "hidden_dim": 32, "initializer_range": 0.2},
    GPT2: {"n_layer": 2, "n_embd": 48},
    T5: {"num_layers": 1, "num_decoder_layers": 1, "d_model": 32, "d_kv": 4, "d_ff": 32},
    WHISPER: {"d_model": 32}
    | {f"{half}_{k}": v for half in ("encoder", "decoder") for k, v in _WHISPER_HALF.items()},
}


def _checkpoint(name, folder):
    """The name or the folder of the PyTorch model."""
    import transformers

    if folder.name != "tiny":
        return name
    if not (saved := folder / "pytorch" / name).exists():
        transformers.set_seed(0)
        config = transformers.AutoConfig.from_pretrained(name, **TINY[name])
        model = getattr(transformers, config.architectures[0])(config)
        if name == WHISPER:
            model.generation_config = transformers.GenerationConfig.from_pretrained(name)
        model.save_pretrained(saved)
        transformers.AutoProcessor.from_pretrained(name).save_pretrained(saved)
    return str(saved)


def _load(task, name, folder, **options):
    """Optimum's model, and its tokenizer or processor."""
    import optimum.onnxruntime
    from transformers import AutoProcessor

    kind, source = getattr(optimum.onnxruntime, f"ORTModelFor{task}"), _checkpoint(name, folder)
    if not (exported := folder / "onnx" / name).exists():
        kind.from_pretrained(source, export=True).save_pretrained(exported)
    return kind.from_pretrained(exported, **options), AutoProcessor.from_pretrained(source)


def _generator(model, inputs):
    def generate():
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        made = model.generate(**inputs, **lengths, return_dict_in_generate=True, output_logits=True)
        return made["logits"]

    return generate


def feature_extraction(folder):
    model, tokenizer = _load("FeatureExtraction", MINILM, folder)
    return lambda: [model(**tokenizer(8 * TEXTS, padding=True, return_tensors="pt"))[0]]


def classification_pipeline(folder):
    from optimum.pipelines import pipeline

    model, tokenizer = _load("SequenceClassification", DISTILBERT, folder)
    classify = pipeline("text-classification", model, tokenizer=tokenizer, accelerator="ort")
    return lambda: [found["score"] for labels in classify(TEXTS, top_k=None) for found in labels]


def causal_generation(folder, use_io_binding=False):
    model, tokenizer = _load("CausalLM", GPT2, folder, use_io_binding=use_io_binding)
    model.generation_config.pad_token_id = tokenizer.eos_token_id
    return _generator(model, tokenizer(TEXTS[0], return_tensors="pt"))


causal_generation_with_io_binding = partial(causal_generation, use_io_binding=True)


def t5(folder):
    model, tokenizer = _load("Seq2SeqLM", T5, folder)
    prompt = f"translate English to German: {TEXTS[0]}"
    return _generator(model, tokenizer(prompt, return_tensors="pt"))


def whisper(folder):
    model, processor = _load("SpeechSeq2Seq", WHISPER, folder)
    features = processor(hum(5), sampling_rate=SAMPLE_RATE, return_tensors="pt")
    return _generator(model, {**features, "language": "en"})


def sentence_transformers(folder):
    """This one has the library export its model, each time."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(_checkpoint(MINILM, folder), backend="onnx")
    return lambda: [model.encode(8 * TEXTS)]

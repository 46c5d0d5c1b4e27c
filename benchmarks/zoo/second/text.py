"""Text encoders and decoders with random weights, in float32, float16 and int4."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.zoo.cases import Cases, Feeds, ensure
from benchmarks.zoo.exporting import BATCH_SEQ, decoder, export, seeded_torch

VOCABULARY = 8000


def random_tokens(batch: int, length: int) -> Feeds:
    """The first row is full; later rows are shorter and padded."""
    lengths = length - np.arange(batch) * length // (batch + 1)
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(3, VOCABULARY, (batch, length))
    return {"input_ids": np.where(mask, ids, 1), "attention_mask": mask}


def encoder(path: Path, model: Any, sizes: list[tuple[int, int]], *, dynamo: bool) -> Cases:
    axes = dict.fromkeys(["input_ids", "attention_mask", "hidden"], BATCH_SEQ)
    hidden = lambda model, ids, mask: model(input_ids=ids, attention_mask=mask)[0]
    example = random_tokens(3, 37)
    export(path, model.eval(), example, ["hidden"], axes, dynamo=dynamo, opset=18, call=hidden)
    return {f"b{b}s{s}": random_tokens(b, s) for b, s in sizes}


def roberta_long(path: Path) -> Cases:
    seeded_torch()
    from transformers import RobertaConfig, RobertaModel

    config = RobertaConfig(
        vocab_size=VOCABULARY,
        hidden_size=312,
        num_hidden_layers=3,
        num_attention_heads=12,
        intermediate_size=1200,
        max_position_embeddings=1026,
    )
    return encoder(path, RobertaModel(config), [(3, 37), (1, 1000)], dynamo=True)


def electra_fp16(path: Path) -> Cases:
    """Half of ELECTRA-Small's layers, converted to float16 with float32 inputs and outputs."""
    seeded_torch()
    import onnx
    from onnxruntime.transformers.onnx_model import OnnxModel
    from transformers import ElectraConfig, ElectraModel

    model = ElectraModel(ElectraConfig(vocab_size=VOCABULARY, num_hidden_layers=6))
    cases = encoder(path, model, [(3, 37), (1, 200)], dynamo=True)
    converted = OnnxModel(onnx.load(path))
    converted.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    converted.save_model_to_file(str(path))
    return cases


def llama(path: Path) -> Cases:
    """Six layers of SmolLM2's shape: rotary embeddings, grouped heads, RMSNorm and SwiGLU."""
    seeded_torch()
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=6,
        num_attention_heads=9,
        num_key_value_heads=3,
        attn_implementation="eager",
    )
    text = random_tokens(1, 1001)["input_ids"]
    cases = {"prefill37": (0, 37), "decode37": (37, 1), "decode1000": (1000, 1)}
    return decoder(path, LlamaForCausalLM(config).eval(), text, cases, opset=17)


def llama_int4(path: Path) -> Cases:
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    source = ensure("llama", llama, path.parents[1])
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))
    return {
        case: dict(np.load(source.with_name(f"{case}.npz"))) for case in ("prefill37", "decode37")
    }

"""The second zoo: small models of other families, at odd sizes."""

from benchmarks.zoo.cases import Builder
from benchmarks.zoo.second import audio, classifiers, dense_vision, seq2seq, tabular, text

MODELS: dict[str, Builder] = {
    "densenet": classifiers.densenet,
    "shufflenet": classifiers.shufflenet,
    "mobilenetv3": classifiers.mobilenetv3,
    "swin": classifiers.swin,
    "detector": dense_vision.detector,
    "diffusion-unet": dense_vision.diffusion_unet,
    "super-resolution": dense_vision.super_resolution,
    "roberta-long": text.roberta_long,
    "electra-fp16": text.electra_fp16,
    "llama": text.llama,
    "llama-int4": text.llama_int4,
    "t5-merged": seq2seq.t5_merged,
    "wav2vec2": audio.wav2vec2,
    "gru": audio.gru,
    "xgboost": tabular.xgboost,
    "forest-pipeline": tabular.forest_pipeline,
}

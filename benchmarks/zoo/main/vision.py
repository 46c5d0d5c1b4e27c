"""Image models."""

import tempfile
from pathlib import Path
from typing import Any

from benchmarks.zoo.cases import Cases, Feeds, ensure
from benchmarks.zoo.exporting import BATCH, classifier, export, randomise, seeded_torch
from benchmarks.zoo.fetch import download
from benchmarks.zoo.inputs import images


def resnet18(path: Path) -> Cases:
    nn = seeded_torch().nn
    from safetensors.torch import load_file

    weights = load_file(download("timm/resnet18.a1_in1k", "model.safetensors"))

    def load(layer: Any, prefix: str) -> Any:
        layer.load_state_dict({key: weights[f"{prefix}.{key}"] for key in layer.state_dict()})
        return layer

    def conv_bn(conv: str, norm: str, stride: int = 1) -> Any:
        out, into, size, _ = weights[f"{conv}.weight"].shape
        layer = nn.Conv2d(into, out, size, stride, size // 2, bias=False)
        return nn.Sequential(load(layer, conv), load(nn.BatchNorm2d(out), norm))

    def block(name: str, stride: int) -> Any:
        first = conv_bn(f"{name}.conv1", f"{name}.bn1", stride)
        body = nn.Sequential(first, nn.ReLU(), conv_bn(f"{name}.conv2", f"{name}.bn2"))
        if stride == 1:
            return nn.ModuleList([body, nn.Identity()])
        return nn.ModuleList([body, conv_bn(f"{name}.downsample.0", f"{name}.downsample.1", 2)])

    def forward(parts: Any, x: Any) -> Any:
        x = parts[0](x)
        for body, shortcut in parts[1]:
            x = (body(x) + shortcut(x)).relu()
        return parts[2](x)

    stem = nn.Sequential(conv_bn("conv1", "bn1", 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    blocks = [
        block(f"layer{i}.{j}", 2 if i > 1 and j == 0 else 1) for i in range(1, 5) for j in (0, 1)
    ]
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), load(nn.Linear(512, 1000), "fc"))
    model = nn.ModuleList([stem, nn.ModuleList(blocks), head])
    cases = {f"b{b}": {"pixel_values": images(b, 224, 224)} for b in (1, 8)}
    axes = {"pixel_values": BATCH, "logits": BATCH}
    export(path, model, cases["b1"], ["logits"], axes, dynamo=False, opset=17, call=forward)
    return cases


def resnet50(path: Path) -> Cases:
    from transformers import ResNetForImageClassification

    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return classifier(path, model, dynamo=False, opset=17)


def resnet50_qdq(path: Path) -> Cases:
    from onnxruntime import quantization

    source = ensure("resnet50", resnet50, path.parents[1])
    batches = ({"pixel_values": images(1, 224, 224, seed)} for seed in range(100, 116))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Feeds | None:
            return next(batches, None)

    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder, "prepared.onnx")
        quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
        qdq = quantization.QuantFormat.QDQ
        quantization.quantize_static(prepared, path, Reader(), qdq, per_channel=True)
    return {"b1": {"pixel_values": images(1, 224, 224)}}


def mobilenetv2(path: Path) -> Cases:
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    config = MobileNetV2Config(num_labels=1000, tf_padding=False)
    model = randomise(MobileNetV2ForImageClassification(config), 224)
    return classifier(path, model, dynamo=False, opset=13)


def efficientnet_b0(path: Path) -> Cases:
    torch = seeded_torch()
    from transformers import EfficientNetConfig, EfficientNetForImageClassification

    config = EfficientNetConfig(
        num_labels=1000, width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280
    )
    model = EfficientNetForImageClassification(config)
    model.efficientnet.pooler = torch.nn.AdaptiveAvgPool2d(1)  # Instead of a 1280x1280 window.
    return classifier(path, randomise(model, 224), dynamo=True, opset=18, dynamic=False)


def convnext_tiny(path: Path) -> Cases:
    from transformers import ConvNextConfig, ConvNextForImageClassification

    config = ConvNextConfig(num_labels=1000, layer_scale_init_value=0.5)
    model = randomise(ConvNextForImageClassification(config), 224)
    return classifier(path, model, dynamo=True, opset=20)


def unet(path: Path) -> Cases:
    torch = seeded_torch()
    nn = torch.nn

    def conv(into: int, out: int) -> Any:
        return nn.Sequential(nn.Conv2d(into, out, 3, padding=1), nn.BatchNorm2d(out), nn.ReLU())

    class Level(torch.nn.Module):
        def __init__(self, into: int, width: int, inner: Any, up: Any) -> None:
            super().__init__()
            self.encode = nn.Sequential(conv(into, width), conv(width, width))
            self.below = nn.Sequential(nn.MaxPool2d(2), inner, up)
            self.decode = nn.Sequential(conv(2 * width, width), conv(width, width))

        def forward(self, x: Any) -> Any:
            x = self.encode(x)
            return self.decode(torch.cat([x, self.below(x)], 1))

    def resize(width: int, mode: str) -> Any:
        return nn.Sequential(nn.Conv2d(2 * width, width, 1), nn.Upsample(None, 2, mode))

    net = nn.Sequential(conv(128, 256), conv(256, 256))
    net = Level(64, 128, net, nn.ConvTranspose2d(256, 128, 2, 2))
    net = Level(32, 64, net, nn.ConvTranspose2d(128, 64, 4, 2, 1))
    net = Level(16, 32, net, resize(32, "nearest"))
    net = Level(3, 16, net, resize(16, "bilinear"))
    model = randomise(nn.Sequential(net, nn.Conv2d(16, 4, 1)), 128)
    case = {"image": images(1, 256, 256)}
    export(path, model, case, ["mask"], {"image": BATCH, "mask": BATCH}, dynamo=False, opset=17)
    return {"b1": case}


def vit(path: Path) -> Cases:
    from transformers import ViTForImageClassification

    model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return classifier(path, model, dynamo=True, opset=18)

"""Image classifiers with random weights."""

from pathlib import Path
from typing import Any

from benchmarks.zoo.cases import Cases
from benchmarks.zoo.exporting import BATCH, classifier, export, randomise, seeded_torch
from benchmarks.zoo.inputs import images
from benchmarks.zoo.second.layers import conv_bn, residual, wired


def export_any_size(path: Path, layers: list[Any], width: int, *, dynamo: bool) -> Cases:
    """Add a pooled head to `layers` and export them with a free batch, height and width."""
    nn = seeded_torch().nn
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)]
    model = randomise(nn.Sequential(*layers, *head), 96)
    axes = {"image": {0: "batch", 2: "height", 3: "width"}, "logits": BATCH}
    cases = {
        "b1-300x500": {"image": images(1, 300, 500)},
        "b3-160x160": {"image": images(3, 160, 160)},
    }
    opset = 18 if dynamo else 14
    export(path, model, cases["b3-160x160"], ["logits"], axes, dynamo=dynamo, opset=opset)
    return cases


def densenet(path: Path) -> Cases:
    """A DenseNet-BC with a growth rate of 20."""
    torch = seeded_torch()
    nn = torch.nn

    def bn_conv(into: int, out: int, size: int) -> Any:
        conv = nn.Conv2d(into, out, size, padding=size // 2, bias=False)
        return nn.Sequential(nn.BatchNorm2d(into), nn.ReLU(), conv)

    width, growth = 40, 20
    layers = [conv_bn(3, width, 7, 2, activation=nn.ReLU), nn.MaxPool2d(3, 2, 1)]
    for stage, depth in enumerate((4, 6, 8, 6)):
        if stage:
            layers += [bn_conv(width, width // 2, 1), nn.AvgPool2d(2)]
            width //= 2
        for _ in range(depth):
            body = nn.Sequential(bn_conv(width, 4 * growth, 1), bn_conv(4 * growth, growth, 3))
            layers.append(wired(lambda inner, x: torch.cat([x, inner(x)], 1), body))
            width += growth
    return export_any_size(path, [*layers, nn.BatchNorm2d(width), nn.ReLU()], width, dynamo=False)


def shufflenet(path: Path) -> Cases:
    """ShuffleNet V2 at width 1.0."""
    torch = seeded_torch()
    nn = torch.nn

    def shuffle(left: Any, right: Any) -> Any:
        x = torch.cat([left, right], 1)
        batch, channels, height, width = x.shape
        x = x.view(batch, 2, channels // 2, height, width).transpose(1, 2)
        return x.reshape(batch, channels, height, width)

    def separable(into: int, out: int, stride: int) -> Any:
        return nn.Sequential(
            conv_bn(into, into, 3, stride, into), conv_bn(into, out, 1, activation=nn.ReLU)
        )

    def branch(into: int, out: int, stride: int) -> Any:
        return nn.Sequential(conv_bn(into, out, 1, activation=nn.ReLU), separable(out, out, stride))

    def split_unit(inner: Any, x: Any) -> Any:
        left, right = x.chunk(2, 1)
        return shuffle(left, inner(right))

    width = 24
    layers = [conv_bn(3, width, 3, 2, activation=nn.ReLU), nn.MaxPool2d(3, 2, 1)]
    for half, depth in ((58, 4), (116, 8), (232, 4)):
        sides = separable(width, half, 2), branch(width, half, 2)
        layers.append(wired(lambda left, right, x: shuffle(left(x), right(x)), *sides))
        layers += [wired(split_unit, branch(half, half, 1)) for _ in range(depth - 1)]
        width = 2 * half
    layers.append(conv_bn(width, 1024, 1, activation=nn.ReLU))
    return export_any_size(path, layers, 1024, dynamo=False)


def mobilenetv3(path: Path) -> Cases:
    """MobileNetV3-Small."""
    nn = seeded_torch().nn

    def excite(width: int) -> Any:
        squeezed = 8 * -(-width // 32)
        gate = [nn.Conv2d(width, squeezed, 1), nn.ReLU(), nn.Conv2d(squeezed, width, 1)]
        scale = nn.Sequential(nn.AdaptiveAvgPool2d(1), *gate, nn.Hardsigmoid())
        return wired(lambda inner, x: x * inner(x), scale)

    # Kernel size, expanded channels, output channels, stride.
    blocks = [(3, 16, 16, 2), (3, 72, 24, 2), (3, 88, 24, 1), (5, 96, 40, 2), (5, 240, 40, 1)]
    blocks += [(5, 240, 40, 1), (5, 120, 48, 1), (5, 144, 48, 1), (5, 288, 96, 2)]
    blocks += [(5, 576, 96, 1)] * 2
    width = 16
    layers = [conv_bn(3, width, 3, 2, activation=nn.Hardswish)]
    for size, expanded, out, stride in blocks:
        activation = nn.ReLU if size == 3 else nn.Hardswish
        body = nn.Sequential(
            conv_bn(width, expanded, 1, activation=activation),
            conv_bn(expanded, expanded, size, stride, expanded, activation),
            nn.Identity() if out == 24 else excite(expanded),
            conv_bn(expanded, out, 1),
        )
        layers.append(residual(body) if stride == 1 and out == width else body)
        width = out
    layers.append(conv_bn(width, 576, 1, activation=nn.Hardswish))
    return export_any_size(path, layers, 576, dynamo=True)


def swin(path: Path) -> Cases:
    """A narrow Swin Transformer: attention in shifted windows."""
    seeded_torch()
    from transformers import SwinConfig, SwinForImageClassification

    config = SwinConfig(num_labels=1000, embed_dim=48, depths=[2, 2, 2, 2], num_heads=[2, 4, 8, 16])
    model = randomise(SwinForImageClassification(config), 224)
    return classifier(path, model, dynamo=False, opset=17)

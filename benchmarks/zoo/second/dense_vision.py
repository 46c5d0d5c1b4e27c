"""Image models with random weights that answer with boxes or images."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.zoo.cases import Cases
from benchmarks.zoo.exporting import BATCH, export, randomise, seeded_torch
from benchmarks.zoo.inputs import images
from benchmarks.zoo.second.layers import conv_bn, residual, wired

ANY_IMAGE = {0: "batch", 2: "height", 3: "width"}


def non_max_suppression(boxes: Any, scores: Any) -> Any:
    """Rows of (image, class, box), traced as ONNX's operator the way YOLO exporters do."""
    import torch

    class Suppress(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, boxes: Any, scores: Any) -> Any:
            return torch.zeros((5, 3), dtype=torch.int64)

        @staticmethod
        def symbolic(graph: Any, boxes: Any, scores: Any) -> Any:
            limits = [graph.op("Constant", value_t=torch.tensor([v])) for v in (20, 0.45, 0.7)]
            return graph.op("NonMaxSuppression", boxes, scores, *limits, center_point_box_i=1)

    return Suppress.apply(boxes, scores)


def detector(path: Path) -> Cases:
    """A YOLO-style detector of 20 classes that decodes and suppresses its own boxes."""
    torch = seeded_torch()
    nn = torch.nn

    def conv(into: int, out: int, size: int = 3, stride: int = 1) -> Any:
        return conv_bn(into, out, size, stride, activation=nn.SiLU)

    def cross_stage(into: int, out: int) -> Any:
        def forward(first: Any, body: Any, last: Any, x: Any) -> Any:
            left, right = first(x).split(out // 2, 1)
            return last(torch.cat([left, right, body(right)], 1))

        body = residual(nn.Sequential(conv(out // 2, out // 2), conv(out // 2, out // 2)))
        return wired(forward, conv(into, out, 1), body, conv(3 * out // 2, out, 1))

    def pyramid(first: Any, pool: Any, last: Any, x: Any) -> Any:
        maps = [first(x)]
        for _ in range(3):
            maps.append(pool(maps[-1]))
        return last(torch.cat(maps, 1))

    def stage(into: int, out: int) -> Any:
        return nn.Sequential(conv(into, out, 3, 2), cross_stage(out, out))

    def merge(small: Any, large: Any) -> Any:
        return torch.cat([nn.functional.interpolate(small, size=large.shape[2:]), large], 1)

    def predict(stages: Any, necks: Any, heads: Any, x: Any) -> Any:
        fine = stages[0](x)
        middle = stages[1](fine)
        coarse = stages[2](middle)
        middle = necks[0](merge(coarse, middle))
        fine = necks[1](merge(middle, fine))
        return [head(level) for head, level in zip(heads, (fine, middle, coarse), strict=True)]

    def detect(model: Any, x: Any) -> Any:
        rows = []
        for stride, level in zip((8, 16, 32), model(x), strict=True):
            ys, xs = torch.meshgrid(*map(torch.arange, level.shape[2:]), indexing="ij")
            level = level.sigmoid()
            centre = (2 * level[:, :2] - 0.5 + torch.stack([xs, ys])) * stride
            extent = (2 * level[:, 2:4]) ** 2 * (4 * stride)
            rows.append(torch.cat([centre, extent, level[:, 4:]], 1).flatten(2))
        candidates = torch.cat(rows, 2)
        boxes, scores = candidates[:, :4].transpose(1, 2), candidates[:, 4:]
        image, label, box = non_max_suppression(boxes, scores).unbind(1)
        return scores[image, label, box], boxes[image, box], label

    pooled = wired(pyramid, conv(160, 80, 1), nn.MaxPool2d(5, 1, 2), conv(320, 160, 1))
    stages = [
        nn.Sequential(conv(3, 10, 3, 2), stage(10, 20), stage(20, 40)),
        stage(40, 80),
        nn.Sequential(stage(80, 160), pooled),
    ]
    necks = [cross_stage(240, 80), cross_stage(120, 40)]
    heads = [nn.Sequential(conv(width, 64), nn.Conv2d(64, 24, 1)) for width in (40, 80, 160)]
    model = randomise(wired(predict, *map(nn.ModuleList, (stages, necks, heads))), 128)
    case = {"image": images(1, 300, 500)}
    outputs = ["scores", "boxes", "labels"]
    axes = {"image": ANY_IMAGE, **{name: {0: "detections"} for name in outputs}}
    export(path, model, case, outputs, axes, dynamo=False, opset=17, call=detect)
    return {"b1-300x500": case}


def diffusion_unet(path: Path) -> Cases:
    """A denoising U-Net: GroupNorm, SiLU, a time embedding and self-attention."""
    torch = seeded_torch()
    nn = torch.nn

    def norm_conv(into: int, out: int) -> Any:
        return nn.Sequential(nn.GroupNorm(8, into), nn.SiLU(), nn.Conv2d(into, out, 3, padding=1))

    def block(into: int, out: int) -> Any:
        def forward(first: Any, shift: Any, second: Any, skip: Any, x: Any, time: Any) -> Any:
            return second(first(x) + shift(time)[:, :, None, None]) + skip(x)

        skip = nn.Identity() if into == out else nn.Conv2d(into, out, 1)
        return wired(forward, norm_conv(into, out), nn.Linear(160, out), norm_conv(out, out), skip)

    def attend(norm: Any, qkv: Any, project: Any, x: Any, time: Any) -> Any:
        heads = qkv(norm(x)).flatten(2).reshape(x.shape[0], 3, 4, 40, -1).transpose(3, 4)
        mixed = nn.functional.scaled_dot_product_attention(*heads.unbind(1))
        return x + project(mixed.transpose(2, 3).reshape(x.shape))

    def level(width: int, inner: Any) -> Any:
        def forward(encode: Any, down: Any, low: Any, up: Any, decode: Any, x: Any, t: Any) -> Any:
            x = encode(x, t)
            return decode(torch.cat([x, up(low(down(x), t))], 1), t)

        down = nn.Conv2d(width, 2 * width, 3, 2, 1)
        up = nn.Sequential(nn.Upsample(None, 2), nn.Conv2d(2 * width, width, 3, padding=1))
        return wired(forward, block(width, width), down, inner, up, block(2 * width, width))

    def denoise(embed: Any, first: Any, body: Any, last: Any, x: Any, step: Any) -> Any:
        angles = step[:, None].float() * torch.exp(torch.arange(20) * -0.46)
        return last(body(first(x), embed(torch.cat([angles.sin(), angles.cos()], 1))))

    attention = wired(attend, nn.GroupNorm(8, 160), nn.Conv2d(160, 480, 1), nn.Conv2d(160, 160, 1))
    embed = nn.Sequential(nn.Linear(40, 160), nn.SiLU(), nn.Linear(160, 160), nn.SiLU())
    body = level(40, level(80, attention))
    model = wired(denoise, embed, nn.Conv2d(3, 40, 3, padding=1), body, norm_conv(40, 3))
    cases = {
        f"b{b}-{h}x{w}": {"sample": images(b, h, w), "timestep": np.arange(b, dtype=np.int64) + 17}
        for b, h, w in [(1, 60, 100), (3, 28, 28)]
    }
    axes = {"sample": ANY_IMAGE, "timestep": BATCH, "noise": ANY_IMAGE}
    export(path, model, cases["b3-28x28"], ["noise"], axes, dynamo=False, opset=17)
    return cases


def super_resolution(path: Path) -> Cases:
    """A sub-pixel upscaler with 40 channels, PReLU and a dilated convolution."""
    nn = seeded_torch().nn
    model = nn.Sequential(
        nn.Conv2d(3, 40, 5, padding=2, padding_mode="reflect"),
        nn.PReLU(40),
        nn.Conv2d(40, 12, 1),
        nn.LeakyReLU(0.1),
        nn.Conv2d(12, 40, 3, padding=2, dilation=2),
        nn.Tanh(),
        nn.Conv2d(40, 12, 3, padding=1),
        nn.PixelShuffle(2),
    )
    cases = {f"b1-{h}x{w}": {"image": images(1, h, w)} for h, w in [(300, 500), (37, 53)]}
    axes = {"image": ANY_IMAGE, "upscaled": {0: "batch", 2: "rows", 3: "columns"}}
    export(
        path, randomise(model, 64), cases["b1-37x53"], ["upscaled"], axes, dynamo=False, opset=13
    )
    return cases

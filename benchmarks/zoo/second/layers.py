"""Small building blocks for image models written in plain PyTorch."""

from collections.abc import Callable
from typing import Any


def wired(forward: Callable[..., Any], *parts: Any) -> Any:
    """A module that computes `forward(*parts, *inputs)`."""
    import torch

    class Wired(torch.nn.ModuleList):
        def forward(self, *inputs: Any) -> Any:
            return forward(*self, *inputs)

    return Wired(parts)


def conv_bn(
    into: int, out: int, size: int, stride: int = 1, groups: int = 1, activation: Any = None
) -> Any:
    import torch

    nn = torch.nn
    conv = nn.Conv2d(into, out, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out), *([activation()] if activation else []))


def residual(body: Any) -> Any:
    return wired(lambda inner, x: x + inner(x), body)

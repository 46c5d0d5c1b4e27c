"""On a GPU host: checks results against float64, then times onnxkiln beside PyTorch.

    python -m benchmarks.gpu [MODEL...] [--target cuda|webgpu] [--precision NAME]... [--batch N]

It needs torch, but no network: the models are built here with random weights. Every engine reads
and leaves its tensors on the device, with TF32 off, and is waited for after each run.
"""

import argparse
import copy
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import onnxkiln
from benchmarks.markdown import Table, figure
from benchmarks.zoo.exporting import BATCH, export
from onnxkiln.difference import relative_error

# The relative L2 error that is allowed.
PRECISIONS = {"float32": 1e-4, "float16": 1e-2}
WARM_UP = 5  # torch.compile records its graphs in the first runs.


class Residual(nn.Sequential):
    def forward(self, x: Any) -> Any:
        return x + super().forward(x)


def _conv(into: int, out: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    layer = nn.Conv2d(into, out, size, stride, size // 2, groups=groups)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return nn.Sequential(layer, nn.ReLU())


def _classifier(widths: list[int], block: Callable[[int], list[nn.Module]]) -> nn.Module:
    layers = [_conv(3, widths[0], 7, 2)]
    for into, out in zip([widths[0], *widths], widths):
        layers += [_conv(into, out, 3, 2), Residual(*block(out)), Residual(*block(out))]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 1000)
    return nn.Sequential(*layers, *head)


def resnet() -> tuple[nn.Module, tuple[int, ...]]:
    block = lambda n: [_conv(n, n, 3), _conv(n, n, 3)]
    return _classifier([64, 128, 256, 512], block), (3, 224, 224)


def mobilenet() -> tuple[nn.Module, tuple[int, ...]]:
    block = lambda n: [_conv(n, 6 * n, 1), _conv(6 * n, 6 * n, 3, 1, 6 * n), _conv(6 * n, n, 1)]
    return _classifier([24, 32, 96, 160], block), (3, 224, 224)


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.project = heads, nn.Linear(width, 3 * width)

    def forward(self, x: Any) -> Any:
        parts = self.project(x).chunk(3, -1)
        q, k, v = (p.reshape(-1, x.shape[1], self.heads, 32).transpose(1, 2) for p in parts)
        return nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def encoder() -> tuple[nn.Module, tuple[int, ...]]:
    width, layers = 384, []
    for _ in range(6):
        mix = Residual(SelfAttention(width, width // 32), nn.Linear(width, width))
        widen = Residual(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        layers += [mix, nn.LayerNorm(width), widen, nn.LayerNorm(width)]
    return nn.Sequential(*layers), (128, width)


def mlp() -> tuple[nn.Module, tuple[int, ...]]:
    layers = nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    return nn.Sequential(*layers), (256,)


MODELS = {build.__name__: build for build in (mlp, encoder, resnet, mobilenet)}


def bound(api: Any, session: Any, x: Any, device: str) -> tuple[Callable[[], None], Any]:
    """A run of a session with ONNX Runtime's interface, and its result."""
    binding, value = session.io_binding(), api.OrtValue.ortvalue_from_numpy(x, device, 0)
    binding.bind_ortvalue_input("x", value)
    binding.bind_output("y", device)

    def run(_kept: object = value) -> None:
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()

    run()
    return run, binding.copy_outputs_to_cpu()[0]


def rivals(model: nn.Module, x: Any, path: Path) -> list[Callable[[], object] | None]:
    """PyTorch eager, torch.compile with CUDA graphs, and ONNX Runtime, where each has a GPU."""
    runs: list[Callable[[], object] | None] = [None, None, None]
    if torch.cuda.is_available():
        torch.compiler.reset()
        eager, tensor = model.cuda(), torch.from_numpy(x).cuda()
        for k, module in enumerate([eager, torch.compile(eager, mode="reduce-overhead")]):
            runs[k] = lambda module=module: (module(tensor), torch.cuda.synchronize())
    if find_spec("onnxruntime"):
        import onnxruntime

        if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            providers = [("CUDAExecutionProvider", {"use_tf32": 0})]
            session = onnxruntime.InferenceSession(path, providers=providers)
            runs[2] = bound(onnxruntime, session, x, "cuda")[0]
    return runs


def median_seconds(run: Callable[[], object], seconds: float) -> float:
    for _ in range(WARM_UP):
        run()
    times, deadline = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(name: str, precision: str, options: Any, folder: Path) -> tuple[float, list[Any]]:
    """Our error, and each engine's seconds. A wrong result is not timed."""
    torch.manual_seed(0)
    model, shape = MODELS[name]()
    model, path = model.eval().to(getattr(torch, precision)), folder / f"{name}-{precision}.onnx"
    x = np.random.default_rng(0).standard_normal((options.batch, *shape)).astype(precision)
    with warnings.catch_warnings(action="ignore"):
        export(path, model, {"x": x}, ["y"], {"x": BATCH, "y": BATCH}, dynamo=False, opset=20)
    expected = copy.deepcopy(model).double()(torch.from_numpy(x).double()).numpy()
    compile_options = {"target": options.target, "dims": {"batch": options.batch}}
    with onnxkiln.InferenceSession(path, compile_options=compile_options) as session:
        ours, actual = bound(onnxkiln, session, x, options.target)
        error = relative_error(actual.astype(np.float64), expected)
        runs = [ours, *rivals(model, x, path)] if error <= PRECISIONS[precision] else [None] * 4
        return error, [run and median_seconds(run, options.seconds) for run in runs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="|".join(MODELS))
    parser.add_argument("--target", choices=("cuda", "webgpu"), default="cuda")
    parser.add_argument("--precision", choices=PRECISIONS, action="append")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=2, help="for each engine")
    options = parser.parse_args()
    if unknown := set(options.models) - MODELS.keys():
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    for found in onnxkiln.get_ep_devices():
        print(f"{found.ep_name} {found.device.device_id}: {found.device.metadata['name']}")
    table = Table(
        "Model", "Relative error", "onnxkiln ms", "Eager ms", "torch.compile ms", "ORT ms"
    )
    print(table.header)
    wrong = False
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for name in options.models or MODELS:
            for precision in options.precision or PRECISIONS:
                error, times = measure(name, precision, options, Path(folder))
                wrong |= error > PRECISIONS[precision]
                cells = [f"{name} {precision}", f"{error:.1e}", *(figure(t, 1e3) for t in times)]
                print(table.row(cells), flush=True)
    if wrong:
        sys.exit("Some results are wrong.")


if __name__ == "__main__":
    try:
        main()
    except onnxkiln.OnnxKilnError as error:
        sys.exit(str(error))

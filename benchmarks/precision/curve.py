"""Speed against error: our budgets, beside the peers' float32 and ONNX Runtime's dynamic int8.

One of the budgets is the error that the int8 model makes. Each model runs its largest case.
"""

import argparse
import logging
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import onnxkiln
from benchmarks.markdown import Table, figure
from benchmarks.precision.calibration import artifact_for, case_files
from benchmarks.precision.chart import INT8, OURS, PEERS, Point, draw
from benchmarks.tuning import model_folder
from onnxkiln.difference import relative_error
from onnxkiln.tools.measure.compare import interleave
from onnxkiln.tools.measure.engine import Engine
from onnxkiln.tools.measure.worker import open_onnxruntime
from onnxkiln_runtime.system import cpu

MODELS = ("minilm", "distilbert", "vit", "gpt2-decode", "whisper-encoder")


def quantised(folder: Path) -> Path:
    """Only its products: ONNX Runtime's integer convolution is slower than its float32 one."""
    if not (path := folder / "dynamic-int8.onnx").exists():
        from onnxruntime.quantization import quantize_dynamic

        logging.disable(logging.WARNING)
        quantize_dynamic(folder / "model.onnx", path, op_types_to_quantize=["MatMul"])
    return path


def prepare(folder: Path, args: argparse.Namespace) -> dict[float | None, Path]:
    """Our artifacts by their budgets: none, the given ones, and last the int8 model's error."""
    model, sample = folder / "model.onnx", case_files(folder)[-1]
    feeds = dict(np.load(sample))
    outputs = (open_onnxruntime(str(x), args.threads)(feeds) for x in (quantised(folder), model))
    int8_error = float(f"{relative_error(*outputs):.3g}")
    artifacts = {each: artifact_for(folder, each) for each in (None, *args.budgets, int8_error)}
    for budget, path in artifacts.items():
        if not (args.reuse and path.exists()):
            onnxkiln.compile(model, path, max_error=budget, inputs=[sample] if budget else [])
    return artifacts


def measure(
    folder: Path, artifacts: dict[float | None, Path], args: argparse.Namespace
) -> list[Point]:
    model, feeds = folder / "model.onnx", dict(np.load(case_files(folder)[-1]))
    entries = [
        *((PEERS, peer, peer, model) for peer in ("onnxruntime", "openvino")),
        (INT8, "onnxruntime int8", "onnxruntime", quantised(folder)),
        *((OURS, f"{OURS} {budget or 'float32'}", OURS, x) for budget, x in artifacts.items()),
    ]
    with ExitStack() as stack:
        engines, outputs = [], []
        for _, label, name, path in entries:
            engines.append(engine := stack.enter_context(Engine(name, args.threads)))
            engine.name = label
            engine.open(path, feeds)
            outputs.append(engine.feed(feeds))
        latencies = interleave(engines, args.seconds)
    return [
        Point(series, label, relative_error(own, outputs[0]), latencies[label].median)
        for (series, label, *_), own in zip(entries, outputs)
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.precision.curve", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", type=model_folder, metavar="MODEL", help=f"default: {MODELS}")
    add("--budgets", type=float, nargs="*", default=[1e-3], metavar="E")
    add("--threads", type=int, default=cpu.usable_cores())
    add("--seconds", type=float, default=5, help="for each model, shared by the engines")
    add("--reuse", action="store_true", help="keep the artifacts that lie beside a model")
    add("--compile-only", action="store_true", help="make the artifacts, and time nothing")
    add("--chart", type=Path, metavar="FILE.svg")
    args = parser.parse_args()
    folders = args.models or map(model_folder, MODELS)
    prepared = {folder: prepare(folder, args) for folder in folders}
    if args.compile_only:
        return
    setup = f"{cpu.model_name()}, {args.threads} threads"
    table = Table("Model, engine", "Error", "ms", "Over float32 peer", "Over int8")
    print(f"{setup}\n{table.header}")
    curves, gains = {}, []
    for folder, artifacts in prepared.items():
        points = curves[folder.name] = measure(folder, artifacts, args)
        peer, int8 = (min(p.seconds for p in points if p.series == s) for s in (PEERS, INT8))
        for _, label, error, seconds in points:
            cells = f"{error:.1e}", figure(seconds, 1e3), f"{peer / seconds:.2f}"
            print(table.row([f"{folder.name}, {label}", *cells, f"{int8 / seconds:.2f}"]))
        gains.append(int8 / points[-1].seconds)
    print(f"\nAt the int8 model's error: {geometric_mean(gains):.2f}x its speed, in the mean")
    if args.chart:
        args.chart.write_text(draw(curves, setup))


if __name__ == "__main__":
    main()

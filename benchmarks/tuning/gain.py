"""Tune models on all their cases, and time each against its untuned compile in new processes."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import onnxkiln
from benchmarks.markdown import Table, figure
from benchmarks.tuning import model_folder
from onnxkiln.tools.measure.compare import OURS, interleave
from onnxkiln.tools.measure.engine import Engine
from onnxkiln_runtime.system import cpu

MODELS = ("resnet18", "mobilenetv2", "minilm", "densenet", "llama", "wav2vec2")


def compare(
    folder: Path, records: Path, seconds: float, budget: float | None
) -> Iterator[tuple[str, float, float]]:
    """Each case's median time, untuned and tuned."""
    cases = {file.stem: dict(np.load(file)) for file in sorted(folder.glob("*.npz"))}
    threads, samples = cpu.usable_cores(), list(cases.values()) if budget else []
    with tempfile.TemporaryDirectory() as scratch:
        with Engine(OURS, threads) as untuned, Engine(OURS, threads) as tuned:
            for name, engine, given in (("untuned", untuned, None), ("tuned", tuned, records)):
                options = {"records": given, "max_error": budget, "inputs": samples}
                made = onnxkiln.compile(folder / "model.onnx", Path(scratch, name), **options)
                engine.name = name
                engine.open(made.path, next(iter(cases.values())))
            for case, feeds in cases.items():
                untuned.feed(feeds)
                tuned.feed(feeds)
                latency = interleave([untuned, tuned], seconds)
                yield case, latency["untuned"].median, latency["tuned"].median


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning.gain", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", type=model_folder, metavar="MODEL", help=f"default: {MODELS}")
    add("--seconds", type=float, default=300, help="to tune each model; 0 only compares")
    add("--trials", type=int, help="the most for each model")
    add("--max-error", type=float, metavar="E", help="tune and compile to this budget")
    add("--compare-seconds", type=float, default=5, help="for each case")
    add("--records", type=Path, metavar="DIR", help="keep the records here, and resume from them")
    args = parser.parse_args()
    table = Table("Model, case", "Untuned ms", "Tuned ms", "Gain", "Trials", "Tuning s")
    print(f"{cpu.model_name()}, {cpu.usable_cores()} threads\n{table.header}")
    gains = []
    with tempfile.TemporaryDirectory() as scratch:
        for folder in args.models or map(model_folder, MODELS):
            records, effort = Path(args.records or scratch, f"{folder.name}.jsonl"), []
            if args.seconds:
                start, budget = time.monotonic(), {"seconds": args.seconds, "trials": args.trials}
                budget["max_error"] = args.max_error
                inputs = sorted(folder.glob("*.npz"))
                result = onnxkiln.tune(folder / "model.onnx", records, inputs=inputs, **budget)
                effort = [str(result.trials), figure(time.monotonic() - start)]
            ratios = []
            times = compare(folder, records, args.compare_seconds, args.max_error)
            for case, before, after in times:
                ratios.append(before / after)
                cells = figure(before, 1e3), figure(after, 1e3), f"{ratios[-1]:.3f}"
                print(table.row([f"{folder.name} {case}", *cells, *effort]), flush=True)
            gains.append(geometric_mean(ratios))
    print(f"\nGeometric mean {geometric_mean(gains):.3f}x; least {min(gains):.3f}x")


if __name__ == "__main__":
    main()

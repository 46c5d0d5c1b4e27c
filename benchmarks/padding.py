"""Time batches with and without padding, on the models of `python -m benchmarks.zoo --padded`.

"Dense" is onnxkiln without the pass that skips padding. A ratio is the other's time over ours.
"""

import argparse
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np

import onnxkiln
from benchmarks.markdown import Table, figure
from benchmarks.zoo import PADDED_FOLDER
from benchmarks.zoo.cases import Array, Feeds
from onnxkiln.tools.measure.compare import OURS, PEERS
from onnxkiln.tools.measure.engine import Engine
from onnxkiln_passes import manager

DENSE = "dense"
TURN_SECONDS = 0.02


def compile_both(folder: Path) -> None:
    model, is_embedder = folder / "model.onnx", folder.name.endswith("embedder")
    summary = onnxkiln.compile(model, folder / f"{OURS}.kiln", skip_padding=is_embedder)
    if summary.padding_computed:
        raise SystemExit(f"{folder.name}: {summary.padding_computed}")
    others = [step for step in manager.PASSES if step.name != "skip_padding"]
    with mock.patch.object(manager, "PASSES", others):
        onnxkiln.compile(model, folder / f"{DENSE}.kiln")


def error(found: Array, expected: Array, feeds: Feeds) -> float:
    """Relative to the largest output. Padded positions must hold zeros."""
    if expected.ndim == 3:
        expected = expected * feeds["attention_mask"][..., None]
    return float(np.abs(found - expected).max() / np.abs(expected).max())


def times(engines: dict[str, Engine], seconds: float) -> dict[str, list[float]]:
    """The engines take short turns, so that each meets the same noise."""
    turns: dict[str, list[float]] = {name: [] for name in engines}
    while seconds > 0:
        for name, engine in engines.items():
            samples = engine.sample(TURN_SECONDS)
            turns[name].append(median(samples))
            seconds -= sum(samples)
    return turns


def measure(folder: Path, args: argparse.Namespace, table: Table) -> None:
    cases = {file.stem: dict(np.load(file)) for file in sorted(folder.glob("*.npz"))}
    cases = {name: feeds for name, feeds in cases.items() if name.startswith(args.cases)}
    with ExitStack() as stack:
        engines = {}
        for name in (OURS, DENSE, *args.against):
            is_peer = name in PEERS
            engines[name] = stack.enter_context(Engine(name if is_peer else OURS, args.threads))
            source = folder / ("model.onnx" if is_peer else f"{name}.kiln")
            engines[name].open(source, dict(np.load(folder / "full1x16.npz")))
        for case, feeds in cases.items():
            outputs = {name: engine.feed(feeds)[0] for name, engine in engines.items()}
            turns = times(engines, args.seconds)
            ratios = {name: median(np.divide(turns[name], turns[OURS])) for name in turns}
            cells = [figure(median(each), 1e3) for each in turns.values()]
            cells.append(f"{ratios[DENSE]:.3f}")
            cells.append(figure(min((ratios[peer] for peer in args.against), default=None)))
            expected = outputs[args.against[0] if args.against else DENSE]
            cells.append(f"{error(outputs[OURS], expected, feeds):.0e}")
            print(table.row([f"{folder.name} {case}", *cells]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.padding", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: every model")
    parser.add_argument("--zoo", type=Path, default=PADDED_FOLDER)
    parser.add_argument("--cases", default="", help="only those that start so: padded or full")
    parser.add_argument("--against", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=5.0, help="for each case")
    parser.add_argument("--reuse", action="store_true", help="keep the artifacts of the last run")
    args = parser.parse_args()
    folders = [args.zoo / name for name in args.names] or sorted(args.zoo.glob("[!.]*"))
    engines = (f"{name} ms" for name in (OURS, DENSE, *args.against))
    table = Table("Model and case", *engines, "to dense", "to peers", "error")
    print(table.header)
    for folder in folders:
        if not (args.reuse and (folder / f"{DENSE}.kiln").exists()):
            compile_both(folder)
        measure(folder, args, table)


if __name__ == "__main__":
    main()

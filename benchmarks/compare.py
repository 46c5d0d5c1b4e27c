"""Compare onnxkiln with ONNX Runtime and OpenVINO on a zoo, and print Markdown tables.

A ratio is the better peer's figure over ours, so higher is better.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib.metadata import version
from itertools import tee
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks.markdown import Table, figure
from benchmarks.precision.calibration import (
    Calibration,
    artifact_for,
    budget_flags,
    calibration,
    case_files,
)
from benchmarks.zoo import MAIN_FOLDER, SECOND_FOLDER
from onnxkiln.tools.measure.compare import OURS, PEERS, Result, compare
from onnxkiln_runtime.system import cpu


@dataclass
class Entry:
    """One model's results."""

    name: str
    engines: dict[str, Result] = field(default_factory=dict)
    compile_seconds: dict[str, float] = field(default_factory=dict)
    failure: str | None = None
    calibration: Calibration | None = None
    plain_compile_seconds: float | None = None  # Beside those of a compile to a budget.

    def latency_ratios(self) -> dict[str, float]:
        ratios = {}
        for case, ours in self.engines[OURS].latency.items():
            times = [peer.latency[case].median for peer in self._peers() if case in peer.latency]
            ratios[case] = min(times) / ours.median
        return ratios

    def ratio(self, measure: str) -> float:
        if measure == "latency":
            return geometric_mean(self.latency_ratios().values())
        best = min(getattr(peer, measure) for peer in self._peers() if not peer.failure)
        return float(best / getattr(self.engines[OURS], measure))

    def _peers(self) -> list[Result]:
        return [result for name, result in self.engines.items() if name != OURS]


def timed_compile(model: Path, artifact: Path, *flags: str, **environment: str) -> float:
    """Seconds for the whole `onnxkiln compile` command."""
    command = [sys.executable, "-m", "onnxkiln", "compile", str(model), "-o", str(artifact), *flags]
    start = time.perf_counter()
    subprocess.run(
        command, env=os.environ | environment, check=True, capture_output=True, text=True
    )
    return time.perf_counter() - start


def compile_times(
    model: Path, artifact: Path, args: argparse.Namespace, *flags: str
) -> dict[str, float]:
    if args.reuse and artifact.exists():
        return {}
    if not args.empty_cache:
        return {"compile": timed_compile(model, artifact, *flags)}
    with tempfile.TemporaryDirectory() as cache:
        steps = ("compile",) if args.max_error else ("compile", "recompile")
        return {
            step: timed_compile(model, artifact, *flags, ONNXKILN_CACHE=cache) for step in steps
        }


def compile_model(folder: Path, args: argparse.Namespace) -> Entry:
    model, entry = folder / "model.onnx", Entry(folder.name)
    try:
        entry.compile_seconds = compile_times(model, artifact_for(folder, None), args)
        if budget := args.max_error:
            samples = case_files(folder)[0 if args.all_cases else -1 :]
            flags = budget_flags(budget, samples)
            entry.plain_compile_seconds = entry.compile_seconds.get("compile")
            entry.compile_seconds = compile_times(model, artifact_for(folder, budget), args, *flags)
            entry.calibration = calibration(folder, budget, samples)
    except subprocess.CalledProcessError as error:
        entry.failure = error.stderr.strip()[-400:] or str(error)
    return entry


def measure_model(folder: Path, args: argparse.Namespace) -> Entry:
    if (entry := compile_model(folder, args)).failure:
        return entry
    model, artifact = folder / "model.onnx", artifact_for(folder, args.max_error)
    files = case_files(folder)
    results = compare(
        {OURS: artifact, **dict.fromkeys(args.against, model)},
        {file.stem: dict(np.load(file)) for file in files},
        threads=args.threads,
        seconds=args.seconds,
        reference=model,
        launches=1 if args.latency else 2,
    )
    failure = results[OURS].failure
    if all(results[peer].failure for peer in args.against):
        failure = failure or "no peer runs it"
    return replace(entry, engines=results, failure=failure)


def latency_rows(entry: Entry) -> Iterator[list[str]]:
    if entry.failure:
        yield [entry.name, "failed"]
        return
    for case, ratio in entry.latency_ratios().items():
        latencies = [result.latency.get(case) for result in entry.engines.values()]
        times = [figure(latency.median if latency else None, 1e3) for latency in latencies]
        error = f"{entry.engines[OURS].error[case]:.0e}"
        yield [f"{entry.name} {case}", *times, f"{ratio:.2f}", error]


def resource_table(
    entries: Sequence[Entry], engines: Sequence[str], args: argparse.Namespace
) -> str:
    names = " / ".join(engines)
    steps = ["compile", "recompile"] if args.empty_cache else ["compile"]
    titles = [f"Cold start ms: {names}", "Ratio", f"Peak MB: {names}", "Ratio"]
    table = Table("Model", *titles, *(f"{step.capitalize()} s" for step in steps))
    lines = [table.header]
    for entry in entries:
        cells = [entry.name]
        for measure, scale in (("cold_start", 1e3), ("peak_memory", 1e-6)):
            values = [None if r.failure else getattr(r, measure) for r in entry.engines.values()]
            cells += [" / ".join(figure(v, scale) for v in values), f"{entry.ratio(measure):.2f}"]
        lines.append(
            table.row([*cells, *(figure(entry.compile_seconds.get(step)) for step in steps)])
        )
    return "\n".join(lines)


def budget_rows(entries: Iterable[Entry]) -> Iterator[str]:
    errors = "Error", "Other cases", "Fresh inputs"
    table = Table("Model", *errors, "Size", "Float32 work", "Compile s", "Plain compile s")
    yield table.header
    for entry in entries:
        if not (found := entry.calibration):
            yield table.row([entry.name, f"failed: {entry.failure}"])
            continue
        worst = found.error, found.on_other_cases, found.on_fresh_inputs
        cells = ["-" if error is None else f"{error:.1e}" for error in worst]
        cells += [f"{found.size:.2f}", f"{found.float32_work:.0%}"]
        cells += map(figure, (entry.compile_seconds.get("compile"), entry.plain_compile_seconds))
        yield table.row([entry.name, *cells])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help="names from either zoo, or model folders")
    add("--second", action="store_true", help="run the whole second zoo, not the main one")
    add("--threads", type=int, default=cpu.usable_cores())
    add("--seconds", type=float, default=2.5, help="for each case, shared by the engines")
    add("--against", action="append", choices=PEERS, help="default: both")
    add("--latency", action="store_true", help="leave out cold start, memory and compile time")
    add("--reuse", action="store_true", help="keep the model.kiln that lies beside a model")
    add("--empty-cache", action="store_true", help="compile with an empty cache, then again")
    add("--max-error", type=float, metavar="E", help="compile to this budget, on the largest case")
    add("--all-cases", action="store_true", help="with --max-error, compile on every case")
    add("--compile-only", action="store_true", help="with --max-error, run no peer and time no run")
    add("--json", action="store_true", help="print JSON, and send the tables to standard error")
    args = parser.parse_args()
    if (args.all_cases or args.compile_only) and not args.max_error:
        parser.error("--all-cases and --compile-only need --max-error")
    args.against = args.against or PEERS
    zoos = [SECOND_FOLDER, MAIN_FOLDER] if args.second else [MAIN_FOLDER, SECOND_FOLDER]
    names = args.models or sorted(path.parent.name for path in zoos[0].glob("[!.]*/model.onnx"))
    if not names:
        parser.error(f"{zoos[0]} is empty: build it as benchmarks/README.md describes")
    args.folders = []
    for name in names:
        folders = [root / name for root in (*zoos, Path()) if (root / name / "model.onnx").exists()]
        if not folders:
            parser.error(f"{name} is neither in a zoo nor a folder with a model.onnx")
        args.folders.append(folders[0])
    return args


def main() -> int:
    args = parse_arguments()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed engine starts from bytecode.
    say = partial(print, file=sys.stderr if args.json else sys.stdout, flush=True)
    if args.compile_only:
        shown, checked = tee(compile_model(folder, args) for folder in args.folders)
        for row in budget_rows(shown):
            say(row)
        return int(any(entry.failure for entry in checked))
    engines = [OURS, *args.against]
    versions = {engine: version(engine) for engine in engines}
    say(
        f"{cpu.model_name()}, {args.threads} threads;",
        ", ".join(f"{k} {v}" for k, v in versions.items()),
    )
    table = Table("Model, case", *(f"{name} ms" for name in engines), "Ratio", "Error")
    say(table.header)
    entries = []
    for folder in args.folders:
        entries.append(entry := measure_model(folder, args))
        say("\n".join(map(table.row, latency_rows(entry))))
    finished = [entry for entry in entries if not entry.failure]
    measures = ["latency"] if args.latency else ["latency", "cold_start", "peak_memory"]
    means = {m: geometric_mean(e.ratio(m) for e in finished) for m in measures if finished}
    if finished:
        if not args.latency:
            say(resource_table(finished, engines, args))
        if args.max_error:
            say("\n".join(budget_rows(finished)))
        ratios = ", ".join(f"{m.replace('_', ' ')} {mean:.2f}x" for m, mean in means.items())
        say(f"\nGeometric means over {len(finished)} of {len(entries)} models: {ratios}")
    for entry in entries:
        for failure in {entry.failure, *(r.failure for r in entry.engines.values())} - {None}:
            say(f"\n{entry.name}: {str(failure)[:400]}")
    if args.json:
        models = [asdict(e) | {"ratios": {} if e.failure else e.latency_ratios()} for e in entries]
        setup = {"cpu": cpu.model_name(), "threads": args.threads, "versions": versions}
        results = {"max_error": args.max_error, "models": models, "geometric_means": means}
        print(json.dumps(setup | results, indent=1))
    return int(len(finished) < len(entries))


if __name__ == "__main__":
    sys.exit(main())

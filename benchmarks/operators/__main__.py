"""Compare single operators with ONNX Runtime. A ratio is its median time over ours."""

import argparse
import re
import sys
import tempfile
from itertools import product
from pathlib import Path
from statistics import geometric_mean

import onnx

from benchmarks.markdown import Table, figure
from benchmarks.operators.cases import CASES, SIZES, Case
from onnxkiln import driver
from onnxkiln.difference import relative_error
from onnxkiln.tools.measure.compare import OURS, interleave
from onnxkiln.tools.measure.engine import Engine
from onnxkiln_runtime import OnnxKilnError
from onnxkiln_runtime.system import cpu

PEER = "onnxruntime"
LOWEST_RATIO, HIGHEST_ERROR = 0.8, 1e-4


def measure(case: Case, stem: Path, seconds: float, engines: list[Engine]) -> tuple[float, ...]:
    """Our time, the peer's time, and our error."""
    model, artifact = stem.with_suffix(".onnx"), stem.with_suffix(".kiln")
    if not artifact.exists():
        onnx.save(case.model(), model)
        driver.compile(model, artifact)
    outputs = []
    for engine, path in zip(engines, (artifact, model)):
        engine.open(path, case.feeds)
        outputs.append(engine.feed(case.feeds))
    latencies = interleave(engines, seconds)
    return latencies[OURS].median, latencies[PEER].median, relative_error(*outputs)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="REGEX", help="such as 'Conv.*large'")
    parser.add_argument("--threads", type=int, default=cpu.usable_cores())
    parser.add_argument("--seconds", type=float, default=0.2, help="for each case")
    parser.add_argument("--reuse", type=Path, metavar="DIR", help="keep and reuse artifacts here")
    args = parser.parse_args()
    pattern = re.compile("|".join(args.patterns), re.IGNORECASE)
    chosen = [pair for pair in product(CASES, SIZES) if pattern.search(" ".join(pair))]
    if not chosen:
        parser.error(f"nothing matches; the operators are {', '.join(CASES)}")
    ratios, failed = {}, []
    table = Table("Operator, size", f"{OURS} us", f"{PEER} us", "Ratio", "Error")
    print(table.header)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Engine(OURS, args.threads) as ours,
        Engine(PEER, args.threads) as peer,
    ):
        folder = args.reuse or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name, size in chosen:
            title, case = f"{name} {size}", CASES[name](SIZES[size])
            try:
                *times, error = measure(case, folder / f"{name}-{size}", args.seconds, [ours, peer])
            except OnnxKilnError as failure:
                print(table.row([title, f"failed: {failure}"]))
                failed.append(title)
                continue
            ratios[title] = times[1] / times[0]
            failed += [title] * (error > HIGHEST_ERROR)
            cells = [figure(time, 1e6) for time in times]
            print(table.row([title, *cells, f"{ratios[title]:.2f}", f"{error:.0e}"]), flush=True)
    if ratios:
        slow = [f"{title} {ratio:.2f}" for title, ratio in ratios.items() if ratio < LOWEST_RATIO]
        print(f"\nGeometric mean of {len(ratios)} cases: {geometric_mean(ratios.values()):.2f}x")
        print(f"Under {LOWEST_RATIO}x: {', '.join(slow) or 'none'}")
    print(f"Failed or wrong: {', '.join(failed) or 'none'}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())

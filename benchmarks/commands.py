"""Time each command and Python entry point, as a new process, on a tiny and a very large model."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.markdown import Table, figure

DIGITS = Path(__file__).parents[1] / "tutorials" / "digits"
WIDTH = 4096
QUICK_SECONDS, QUICK_REPEATS = 0.5, 3

FEED, PROTO = "dict(numpy.load('inputs.npz'))", "onnx.load('m.onnx')"
# In this order, with one cache: a compile finds the kernels of the first.
COMMANDS = (
    "--help",
    "devices",
    "compile m.onnx",
    "run m.kiln",
    "run m.onnx",
    "inspect m.kiln",
    "inspect m.kiln --check",
    "inspect m.kiln --run",
    "inspect m.onnx --no-compile",
    "inspect m.onnx",
    "profile m.kiln --seconds 0 --html p.html",
    "bench m.kiln --seconds 0",
    "verify m.onnx",
    "export m.kiln -o c",
    "tune m.onnx --records r.jsonl --trials 0",
)
PROGRAMS = {
    "import onnxkiln": "",
    "install_as_onnxruntime()": "onnxkiln.install_as_onnxruntime()",
    "compile(...)": "onnxkiln.compile('m.onnx', 'again.kiln')",
    'InferenceSession("m.kiln").run(...)': f"onnxkiln.InferenceSession('m.kiln').run(None, {FEED})",
    'InferenceSession("m.onnx").run(...)': f"onnxkiln.InferenceSession('m.onnx').run(None, {FEED})",
    "backend.run_model(...)": f"import onnx; onnxkiln.backend.run_model({PROTO}, {FEED})",
}


def write_tiny(folder: Path) -> None:
    shutil.copy(DIGITS / "model.onnx", folder / "m.onnx")
    shutil.copy(DIGITS / "images.npz", folder / "inputs.npz")


def write_large(folder: Path, layers: int) -> None:
    """Dense layers of 67 MB each, with the weights inside the file."""
    import numpy as np
    import onnx

    body = " ".join(f"p{k} = MatMul(x{k}, w{k}) x{k + 1} = Tanh(p{k})" for k in range(layers))
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["" : 19]>
        large (float[batch, {WIDTH}] x0) => (float[batch, {WIDTH}] x{layers}) {{ {body} }}"""
    )
    rng = np.random.default_rng(0)
    for k in range(layers):
        weights = (rng.random((WIDTH, WIDTH), np.float32) - 0.5) / 16
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{k}"))
    onnx.save(model, folder / "m.onnx")
    np.savez(folder / "inputs.npz", x0=rng.random((1, WIDTH), np.float32))


def measure(arguments: list[str], folder: Path) -> tuple[float, int]:
    """The seconds and the peak resident bytes of a process, or of its largest child."""
    environment = os.environ | {"ONNXKILN_CACHE": str(folder / "cache")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package starts from bytecode.
    command, start = [sys.executable, *arguments], time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return time.perf_counter() - start, 1024 * usage.ru_maxrss


def cells(arguments: list[str], folder: Path) -> list[str]:
    if arguments[2:] == ["run", "m.onnx"]:
        measure(arguments, folder)  # This row and the later ones find the artifact in the cache.
    runs = [measure(arguments, folder)]
    if runs[0][0] < QUICK_SECONDS:
        runs += [measure(arguments, folder) for _ in range(QUICK_REPEATS - 1)]
    seconds, peak = sorted(runs)[len(runs) // 2]
    return [f"{seconds:.2f}", figure(peak, 1e-6)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.commands", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only these rows, and the compile")
    parser.add_argument("--layers", type=int, default=16, help="of the large model, 67 MB each")
    args = parser.parse_args()
    rows = {command: ["-m", "onnxkiln", *command.split()] for command in COMMANDS}
    for title, code in PROGRAMS.items():
        rows[title] = ["-c", f"import {'numpy, ' * (FEED in code)}onnxkiln; {code}"]
    table = Table("Command", "Tiny s", "Tiny MB", "Large s", "Large MB")
    with tempfile.TemporaryDirectory(prefix="onnxkiln-") as scratch:
        tiny, large = folders = Path(scratch, "tiny"), Path(scratch, "large")
        for folder in folders:
            folder.mkdir()
        write_tiny(tiny)
        with ProcessPoolExecutor(1) as pool:  # A child's peak would start from this process's.
            pool.submit(write_large, large, args.layers).result()
        print(table.header)
        for title, arguments in rows.items():
            if title == "compile m.onnx" or re.search(args.pattern, title):
                figures = [cell for folder in folders for cell in cells(arguments, folder)]
                print(table.row([f"`{title}`", *figures]), flush=True)


if __name__ == "__main__":
    main()

import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from onnxkiln.cli.loading import open_session, refuse_overwriting, with_feeds
from onnxkiln.cli.output import Output, duration, table
from onnxkiln.feeds.files import flatten, write_npz
from onnxkiln.flags.definitions import AnyModel, CompileFlags, RunFlags
from onnxkiln_runtime.format.element_types import name_of

SHOWN_VALUES = 5


def run(
    model: AnyModel,
    running: RunFlags,
    flags: CompileFlags,
    output: Output,
    outputs: Annotated[
        Path | None, Option("--outputs", "-o", metavar="OUT.npz", help="Save the outputs.")
    ] = None,
) -> None:
    """Run a model once, and show or save its outputs."""
    refuse_overwriting(model, running, outputs)
    session = open_session(model, flags, running, output)

    def timed_run(feeds: dict[str, Any]) -> tuple[list[Any], float]:
        start = time.perf_counter()
        return session.run(None, feeds), time.perf_counter() - start

    feeds, (values, seconds) = with_feeds(session.manifest.inputs, flags, running, timed_run)
    results = {port.name: value for port, value in zip(session.manifest.outputs, values)}
    if outputs:
        write_npz(outputs, results)
    sides = {"inputs": _describe(feeds), "outputs": _describe(results)}
    lines = []
    for title, tensors in sides.items():
        seeded = title == "inputs" and not running.inputs
        lines.append(title.capitalize() + (" (seeded)" if seeded else ""))
        rows = [(t["name"], f"{t['dtype']}{t['shape']}", _preview(t)) for t in tensors]
        lines += table(rows, "<<<", indent="  ")
    lines.append(f"First run: {duration(seconds)}" + (f". Wrote {outputs}" if outputs else ""))
    output.summary({**sides, "seconds": seconds}, lines)


def _describe(values: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "dtype": name_of(array.dtype),
            "shape": list(array.shape),
            "first_values": array.flat[:SHOWN_VALUES].tolist(),
        }
        for name, array in flatten(values)
    ]


def _preview(tensor: dict[str, Any]) -> str:
    words = [f"{v:.4g}" if isinstance(v, float) else repr(v) for v in tensor["first_values"]]
    return " ".join([*words, *["..."] * int(np.prod(tensor["shape"]) > len(words))])

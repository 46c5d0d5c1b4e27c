from pathlib import Path
from typing import Annotated

from typer import Option

from onnxkiln.cli.flags import CompileFlags, OnnxModel
from onnxkiln.cli.loading import require_onnx
from onnxkiln.cli.output import Output, counted, duration, needs, size


def compile(
    model: OnnxModel,
    flags: CompileFlags,
    output: Output,
    artifact: Annotated[
        Path | None,
        Option("--output", "-o", metavar="OUT.kiln", help="Default: MODEL.kiln, beside the model."),
    ] = None,
) -> None:
    """Compile an ONNX model into one artifact.

    Dynamic sizes stay dynamic: the artifact serves every size, unless --dim fixes one.
    """
    require_onnx(model)
    keywords = flags.keywords()
    with output.progress("Starting") as progress:
        from onnxkiln import driver

        path = artifact or model.with_suffix(".kiln")
        made = driver.compile(model, path, progress=progress, **keywords)
    lines = [
        f"Wrote {made.path} ({size(made.size)}) in {duration(made.seconds)}",
        f"{counted(made.nodes, 'node')} became {counted(made.kernels, 'distinct kernel')}, "
        f"{made.cached} of them from the cache",
        f"Built for {made.cpu}; needs {needs(made.features)}",
    ]
    if found := made.records:
        lines.append(f"The records match {counted(found.matched, 'kernel')}, {found.tuned} tuned")
        skipped = {
            "stale": found.stale,
            "for other hardware": found.foreign,
            "for other kernels": found.unused,
            "unreadable": found.unreadable,
        }
        if any(skipped.values()):
            lines[-1] += "; skipped " + ", ".join(f"{n} {why}" for why, n in skipped.items() if n)
    output.summary(made, lines)

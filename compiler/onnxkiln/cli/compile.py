from pathlib import Path
from typing import Annotated

from typer import Option

from onnxkiln.cli.flags import CompileFlags, OnnxModel
from onnxkiln.cli.loading import require_onnx
from onnxkiln.cli.output import Output, counted, duration, size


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
        f"Built for {made.cpu}; needs {' '.join(made.features) or 'no optional CPU feature'}",
    ]
    output.summary(made, lines)

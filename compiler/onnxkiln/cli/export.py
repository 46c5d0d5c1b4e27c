from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxkiln.cli.output import Output, size, table


def export(
    artifact: Annotated[Path, Argument(metavar="MODEL.kiln", help="A compiled artifact.")],
    folder: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Where to write.")],
    output: Output,
) -> None:
    """Write the files that run a model from C.

    They are a shared library, a header, the weights and an example, and need no Python.
    """
    from onnxkiln.export import export as write_files

    files = write_files(artifact, folder)
    rows = [(file, size(file.stat().st_size)) for file in files]
    output.summary({"files": files}, table(rows, "<>"))

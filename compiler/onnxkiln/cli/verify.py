from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from onnxkiln.cli.loading import require_onnx, with_feeds
from onnxkiln.cli.output import Output, counted, table
from onnxkiln.flags.definitions import CompileFlags, OnnxModel, RunFlags
from onnxkiln_runtime.errors import InvalidArgument

if TYPE_CHECKING:
    from onnxkiln.tools.verify.verifier import Divergence


def verify(
    model: OnnxModel,
    running: RunFlags,
    flags: CompileFlags,
    output: Output,
    tolerance: Annotated[
        float | None,
        Option(
            min=0,
            metavar="E",
            help="The largest relative L2 error of an output. "
            "Default: 1e-4; 1e-2 with 16-bit floats; 0.1 with quantised activations; "
            "plus --max-error, or what --precision usually costs.",
        ),
    ] = None,
    repro: Annotated[
        Path | None,
        Option(metavar="DIR", help="A new folder for the small model. Default: MODEL-repro."),
    ] = None,
) -> None:
    """Compare with a reference, and trace a difference.

    The reference is ONNX Runtime if it is installed, and else ONNX's evaluator. On a difference,
    this names the first node that diverges and the pass at fault, writes a small model that shows
    it, and ends with status 1.
    """
    from tempfile import TemporaryDirectory

    require_onnx(model)
    if repro and repro.exists() and (repro.is_file() or any(repro.iterdir())):
        raise InvalidArgument(f"--repro {repro} already holds something")
    with (
        TemporaryDirectory(prefix="onnxkiln-") as scratch,
        output.progress("Compiling") as progress,
    ):
        from onnxkiln.tools.verify.reference import reference_name
        from onnxkiln.tools.verify.verifier import Verifier

        keywords = flags.keywords(running.inputs)
        verifier = Verifier(model, keywords, running.threads or 0, tolerance, Path(scratch))
        feeds, errors = with_feeds(
            verifier.session.manifest.inputs, flags, running, verifier.errors
        )
        wrong = [name for name, error in errors.items() if error > verifier.tolerance]
        found = None
        if wrong:
            folder = repro or _unused(f"{model.stem}-repro")
            found = verifier.explain(wrong[0], feeds, folder, lambda stage: progress(stage, 0, 0))
    document = {
        "reference": reference_name(),
        "tolerance": verifier.tolerance,
        "agrees": not wrong,
        "errors": errors,
        "divergence": found,
    }
    rows = [(name, f"{error:.1e}", "differs" * (name in wrong)) for name, error in errors.items()]
    lines = [
        *table([("Output", "Relative error", ""), *rows], "<><"),
        f"{'Differs from' if wrong else 'Agrees with'} {reference_name()}, at a tolerance of "
        f"{verifier.tolerance:g}, on {'the given' if running.inputs else 'seeded'} inputs.",
        *(_account(found) if found else ()),
    ]
    (output.result if wrong else output.summary)(document, lines)
    raise Exit(int(bool(wrong)))


def _unused(name: str) -> Path:
    paths = (Path(f"{name}-{number}" if number > 1 else name) for number in count(1))
    return next(path for path in paths if not path.exists())


def _account(found: "Divergence") -> list[str]:
    return [
        f"First node that diverges: {found.node!r} ({found.op_type}), in output {found.tensor!r}",
        *(f"  in {place}" for place in reversed(found.inside)),
        f"Introduced by: {found.stage or 'not known'}",
        f"Wrote {found.model} ({counted(found.nodes, 'node')}, error {found.error:.1e}) "
        f"and {found.inputs}",
    ]

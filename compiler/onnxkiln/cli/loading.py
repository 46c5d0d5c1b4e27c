"""From a command's model and flags to a session and its inputs."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from onnxkiln.cli.output import Output, listed_shapes
from onnxkiln.feeds.files import read_feeds
from onnxkiln.feeds.fitting import fit_feeds
from onnxkiln.feeds.generate import guess_sizes, shape_of
from onnxkiln.flags.definitions import CompileFlags, RunFlags
from onnxkiln.ranks import require_ranks
from onnxkiln.session import InferenceSession, is_artifact
from onnxkiln_runtime import OnnxKilnError, SessionOptions
from onnxkiln_runtime.errors import InvalidArgument
from onnxkiln_runtime.format.manifest import Port

_T = TypeVar("_T")


def require_onnx(model: Path) -> None:
    if is_artifact(model):
        raise InvalidArgument(f"{model} is already compiled, and this command needs the ONNX model")


def refuse_overwriting(model: Path, run: RunFlags, *destinations: Path | None) -> None:
    sources = {Path(source).resolve() for source in (model, *(run.inputs or ()))}
    for path in filter(None, destinations):
        if path.resolve() in sources:
            raise InvalidArgument(f"Cannot write {path}: this command reads it")


def open_session(
    model: Path, flags: CompileFlags, run: RunFlags, output: Output, save_as: Path | None = None
) -> InferenceSession:
    """An ONNX model is compiled first, through the cache."""
    options, keywords = SessionOptions(), flags.keywords(run.inputs)
    options.intra_op_num_threads = run.threads or 0
    if is_artifact(model):
        session = InferenceSession(model, options)
        check_artifact_flags(model, session.manifest.inputs, flags, seeded=not run.inputs)
        return session
    options.optimized_model_filepath = str(save_as or "")
    with output.progress("Compiling") as progress:
        keywords["progress"] = progress
        session = InferenceSession(model, options, compile_options=keywords)
    require_ranks(session.manifest.inputs)
    return session


def with_feeds(
    ports: Sequence[Port],
    flags: CompileFlags,
    run: RunFlags,
    action: Callable[[dict[str, Any]], _T],
) -> tuple[dict[str, Any], _T]:
    """The inputs that the flags name, or seeded ones that `action` takes, and what it gives."""
    if run.inputs:
        feeds = read_feeds(run.inputs, ports)
        return feeds, action(feeds)
    try:
        return fit_feeds(ports, flags.sizes(), action)
    except OnnxKilnError as error:
        sizes = guess_sizes(ports) | flags.sizes()
        shapes = {port.name: shape_of(port, sizes) for port in ports if not port.default}
        raise type(error)(
            f"{error}\nThe inputs were made up: {listed_shapes(shapes)}. "
            "Pass real ones with --inputs, or choose sizes with --dim."
        ) from error


def check_artifact_flags(
    model: Path, ports: Sequence[Port], flags: CompileFlags, *, seeded: bool
) -> None:
    """An artifact takes no compile option, but `--dim` can size `seeded` inputs."""
    if unused := [key for key in flags.keywords() if key != "dims" or not seeded]:
        singular = {"dims": "dim", "shapes": "shape"}
        names = ", ".join(f"--{singular.get(key, key).replace('_', '-')}" for key in unused)
        raise InvalidArgument(f"{model} is already compiled, so {names} can have no effect")
    free = {size for port in ports for size in port.shape if isinstance(size, str)}
    if unknown := flags.sizes().keys() - free:
        raise InvalidArgument(f"--dim {min(unknown)}: the model's dynamic sizes are {sorted(free)}")

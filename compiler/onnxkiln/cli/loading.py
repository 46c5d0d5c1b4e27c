"""From a command's model and flags to a session and its inputs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnxkiln.cli.flags import CompileFlags, RunFlags
from onnxkiln.cli.output import Output
from onnxkiln.feeds.files import read_feeds
from onnxkiln.feeds.generate import generate_feeds
from onnxkiln.session import InferenceSession, is_artifact
from onnxkiln_runtime import OnnxKilnError, SessionOptions
from onnxkiln_runtime.errors import InvalidArgument
from onnxkiln_runtime.manifest import Port


def require_onnx(model: Path) -> None:
    if is_artifact(model):
        raise InvalidArgument(f"{model} is already compiled, and this command needs the ONNX model")


def refuse_compile_options(model: Path, keywords: dict[str, Any]) -> None:
    if keywords:
        flags = ", ".join("--dim" if k == "dims" else f"--{k.replace('_', '-')}" for k in keywords)
        raise InvalidArgument(f"{model} is already compiled, so {flags} can have no effect")


def refuse_overwriting(model: Path, run: RunFlags, *destinations: Path | None) -> None:
    sources = {Path(source).resolve() for source in (model, *(run.inputs or ()))}
    for path in filter(None, destinations):
        if path.resolve() in sources:
            raise InvalidArgument(f"Cannot write {path}: this command reads it")


def open_session(
    model: Path, flags: CompileFlags, run: RunFlags, output: Output, save_as: Path | None = None
) -> InferenceSession:
    """An ONNX model is compiled first, through the cache."""
    options, keywords = SessionOptions(), flags.keywords()
    options.intra_op_num_threads = run.threads or 0
    if is_artifact(model):
        if not run.inputs:
            keywords.pop("dims", None)  # They size the seeded inputs instead.
        refuse_compile_options(model, keywords)
        session = InferenceSession(model, options)
        _check_size_names(session.manifest.inputs, flags)
        return session
    options.optimized_model_filepath = str(save_as or "")
    with output.progress("Compiling"):
        return InferenceSession(model, options, compile_options=keywords)


@contextmanager
def feeds_for(
    ports: Sequence[Port], flags: CompileFlags, run: RunFlags
) -> Iterator[dict[str, Any]]:
    """The inputs that the flags name, or seeded ones, which an error in the block then mentions."""
    if run.inputs:
        yield read_feeds(run.inputs, ports)
        return
    feeds = generate_feeds(ports, flags.sizes())
    try:
        yield feeds
    except OnnxKilnError as error:
        shapes = {name: list(getattr(value, "shape", ())) for name, value in feeds.items()}
        raise type(error)(
            f"{error}\nThe inputs were made up, with shapes {shapes}. "
            "Pass real ones with --inputs, or choose sizes with --dim."
        ) from error


def _check_size_names(ports: Sequence[Port], flags: CompileFlags) -> None:
    free = {size for port in ports for size in port.shape if isinstance(size, str)}
    if unknown := flags.sizes().keys() - free:
        raise InvalidArgument(f"--dim {min(unknown)}: the model's dynamic sizes are {sorted(free)}")

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from onnxkiln.cli.loading import open_session, with_feeds
from onnxkiln.cli.output import Output, counted, duration, listed_shapes, shapes_of, size, table
from onnxkiln.flags.definitions import AnyModel, CompileFlags, RunFlags, Seconds
from onnxkiln.session import is_artifact
from onnxkiln_runtime.errors import Fail, InvalidArgument, NoSuchFile
from onnxkiln_runtime.system import cpu

CASE = "inputs"


class Peer(StrEnum):
    ONNXRUNTIME = "onnxruntime"
    OPENVINO = "openvino"


def bench(
    model: AnyModel,
    running: RunFlags,
    flags: CompileFlags,
    output: Output,
    against: Annotated[
        list[Peer] | None,
        Option(metavar="ENGINE", help="Measure onnxruntime or openvino too. Repeatable."),
    ] = None,
    onnx: Annotated[
        Path | None,
        Option(metavar="FILE", help="The other engines' model. Default: MODEL, as an .onnx file."),
    ] = None,
    seconds: Seconds = 3,
) -> None:
    """Time a model, alone or against other engines.

    Measures latency, cold start and memory. Each engine runs in its own process, in short turns,
    while the others are paused.
    """
    from importlib.util import find_spec
    from tempfile import TemporaryDirectory

    from onnxkiln.tools.measure.compare import OURS, compare

    peers = [peer.value for peer in against or ()]
    compiled = is_artifact(model)
    source = onnx or (model.with_suffix(".onnx") if compiled else model)
    if onnx and not peers:
        raise InvalidArgument("--onnx names the model of the engines that --against chooses")
    if peers and not source.is_file():
        raise NoSuchFile(f"{peers[0]} needs the ONNX model, and {source} is missing: use --onnx")
    for peer in peers:
        if not find_spec(peer):
            # OpenVINO's one other dependency is its telemetry, which the benchmark refuses.
            alone = "--no-deps " * (peer == Peer.OPENVINO)
            raise Fail(f"--against {peer} needs that package: pip install {alone}{peer}")
    threads = running.thread_count()
    with TemporaryDirectory(prefix="onnxkiln-") as folder:
        artifact = model if compiled else Path(folder, "model.kiln")
        with open_session(model, flags, running, output, save_as=artifact) as session:
            ports = session.manifest.inputs
            feeds = with_feeds(ports, flags, running, partial(session.run, None))[0]
        with output.progress("Measuring"):
            results = compare(
                {OURS: artifact, **dict.fromkeys(peers, source)},
                {CASE: feeds},
                threads=threads,
                seconds=seconds,
                reference=source if Peer.ONNXRUNTIME in peers else None,
                launches=2,
            )
    for result in results.values():
        if result.failure:
            raise Fail(result.failure)

    engines, notes = {}, []
    rows = [("Engine", "Median", "Fastest", "90%", "Runs", "Cold start", "Peak memory")]
    for name, result in results.items():
        latency = result.latency[CASE]
        ratio = latency.median / results[OURS].latency[CASE].median
        engines[name] = {
            "latency": latency,
            "ratio": ratio,
            "cold_start": result.cold_start,
            "peak_memory": result.peak_memory,
            "error": result.error.get(CASE),
        }
        times = duration(latency.median), duration(latency.fastest), duration(latency.p90)
        costs = duration(result.cold_start), size(result.peak_memory)
        rows.append((name, *times, str(latency.runs), *costs))
        if name != OURS:
            notes.append(f"onnxkiln runs at {ratio:.2f}x the speed of {name}")
    if results[OURS].error:
        notes.append(f"Relative error against onnxruntime: {results[OURS].error[CASE]:.1e}")
    shapes = shapes_of(feeds)
    setup = f"{cpu.model_name()}, {counted(threads, 'thread')}"
    lines = [f"{setup}; {'given' if running.inputs else 'seeded'} inputs {listed_shapes(shapes)}"]
    document = {"cpu": cpu.model_name(), "threads": threads, "inputs": shapes, "engines": engines}
    output.result(document, [*lines, *table(rows, "<>>>>>>"), *notes])

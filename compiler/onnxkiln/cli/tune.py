import signal
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from onnxkiln.cli.loading import require_onnx
from onnxkiln.cli.output import Output, abridged, counted, duration, table
from onnxkiln.flags.definitions import CompileFlags, OnnxModel
from onnxkiln_runtime.errors import InvalidArgument

if TYPE_CHECKING:
    from onnxkiln.tuning.tuner import Result

LOOPBACK = "127.0.0.1"
Host = Annotated[
    str, Option(metavar="ADDRESS", help="Where to listen. Open it only to a network you trust.")
]


def tune(
    model: OnnxModel,
    flags: CompileFlags,
    output: Output,
    inputs: Annotated[
        list[str] | None,
        Option(
            "--inputs",
            "-i",
            metavar="SOURCE",
            help="An .npz file or an ONNX test-data folder. Repeat it to tune for several sizes. "
            "Default: seeded inputs.",
        ),
    ] = None,
    seconds: Annotated[float, Option(metavar="N", help="The time for everything.")] = 300,
    trials: Annotated[
        int | None, Option(min=0, metavar="N", help="Stop sooner, after this many candidates.")
    ] = None,
    threads: Annotated[
        int | None, Option(min=1, metavar="N", help="Default: the measuring machine's cores.")
    ] = None,
    tracker: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Measure on this tracker's workers.")
    ] = None,
    key: Annotated[str | None, Option(metavar="KEY", help="Which of its workers.")] = None,
    seed: Annotated[int, Option(metavar="N", help="Of the search.")] = 0,
) -> None:
    """Search for faster schedules, and append them to --records.

    A run that was stopped resumes from that file. Then compile with the same --records.
    """
    require_onnx(model)
    if flags.records is None:
        raise InvalidArgument("Name the file to append to, such as --records model.jsonl")
    keywords = replace(flags, records=None).keywords()
    with output.progress("Starting") as progress:
        from onnxkiln.tuning import tuner

        result = tuner.tune(
            model,
            flags.records,
            inputs=inputs or (),
            seconds=seconds,
            trials=trials,
            threads=threads,
            tracker=tracker,
            key=key,
            seed=seed,
            progress=progress,
            **keywords,
        )
    output.summary(result, _report(result, inputs or ["seeded inputs"], flags))


def _report(result: "Result", inputs: list[str], flags: CompileFlags) -> list[str]:
    def times(before: float, after: float) -> tuple[str, ...]:
        return duration(before), duration(after), f"{before / after:.2f}x"

    rows: list[tuple[str, ...]] = [
        ("Kernel", "Inputs", "Tried", "Before", "After", "Gain", "Knobs")
    ]
    for kernel in result.kernels:
        name = f"{kernel.schedule} {abridged(kernel.nodes, 1)}"
        sets = ",".join(str(number + 1) for number in kernel.inputs)
        knobs = " ".join(f"{knob}={value}" for knob, value in kernel.changes.items())
        rows.append(
            (name, sets, str(kernel.candidates), *times(kernel.before, kernel.after), knobs)
        )
    for number, (source, run) in enumerate(zip(inputs, result.runs), 1):
        rows.append((f"Whole model, {Path(source).name}", str(number), "", *times(*run), ""))
    hardware = result.hardware
    options = {**result.compile_options, "precision": flags.precision, "max_error": flags.max_error}
    needed = "".join(f" --{k.replace('_', '-')} {v}" for k, v in options.items() if v)
    needed += "".join(f" --inputs {source}" for source in inputs if flags.max_error)
    return [
        *table(rows, "<>>>>><"),
        f"{counted(result.trials, 'trial')} in {duration(result.seconds)} on {hardware.name}, "
        f"{counted(hardware.threads, 'thread')}; {result.failures} failed, "
        f"{result.resumed} resumed",
        f"Compile with --records {result.records}{needed}"
        if result.confirmed
        else "The time ran out before any winner was confirmed. Tune again to resume.",
    ]


def tracker(
    host: Host = LOOPBACK,
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 9190,
) -> None:
    """Start the tracker of a tuning fleet."""
    from onnxkiln.codegen.tir.rpc import Address, serve_tracker
    from onnxkiln.tuning.extra import require_extra

    require_extra("tornado")
    serve_tracker(Address(host, port), lambda at: print(f"Tracker on {at}", flush=True))


def worker(
    tracker: Annotated[str, Option(metavar="HOST:PORT", help="The tracker to register with.")],
    key: Annotated[str, Option(metavar="KEY", help="A name for this kind of hardware.")],
    host: Host = LOOPBACK,
    port: Annotated[
        int | None, Option(min=1, max=65535, metavar="N", help="Default: a free one from 9091.")
    ] = None,
) -> None:
    """Measure kernels for a tuning fleet.

    A worker runs any code that it is sent, by anyone who can reach it.
    """
    from onnxkiln.tuning.machines import serve_jobs

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # TVM's listening thread cannot be stopped.
    serve_jobs(tracker, key, host, port, lambda at: print(f"Worker {key} on {at}", flush=True))

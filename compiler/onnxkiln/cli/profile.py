import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from onnxkiln.cli.loading import open_session, refuse_overwriting, with_feeds
from onnxkiln.cli.output import Output, abridged, counted, duration, in_form, schedule_kind, table
from onnxkiln.flags.definitions import AnyModel, CompileFlags, RunFlags, Seconds
from onnxkiln_runtime.system.atomic_file import atomic_file

if TYPE_CHECKING:
    from onnxkiln.tools.profile.kernels import Kernel, Profile


def profile(
    model: AnyModel,
    running: RunFlags,
    flags: CompileFlags,
    output: Output,
    html: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write a page with the graph, a roofline plot and a table."),
    ] = None,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Write a Chrome trace of one run.")
    ] = None,
    top: Annotated[
        int, Option(min=0, metavar="N", help="List the N slowest kernels; 0 lists all, in order.")
    ] = 20,
    seconds: Seconds = 1,
) -> None:
    """Show where the time goes, kernel by kernel."""
    from onnxkiln.tools.measure.peak import measure_peak
    from onnxkiln.tools.profile.kernels import take_profile
    from onnxkiln.tools.profile.page import render_page
    from onnxkiln_runtime.api.profiling import chrome_trace

    refuse_overwriting(model, running, html, trace)
    session = open_session(model, flags, running, output)
    threads = running.thread_count()
    with output.progress("Measuring"):
        feeds = with_feeds(session.manifest.inputs, flags, running, partial(session.run, None))[0]
        peak = measure_peak(threads) if session.manifest.target["kind"] == "cpu" else None
        taken, last_run = take_profile(session, feeds, seconds, peak)
    in_kernels = sum(kernel.seconds for kernel in taken.kernels)
    headline = (
        f"{duration(taken.seconds)} a run, {duration(in_kernels)} of it in "
        f"{counted(len(taken.kernels), 'kernel')} (medians of {taken.runs} runs)"
    )
    if peak:
        headline += (
            f". Peak on {counted(threads, 'thread')}: "
            f"{peak.flops / 1e9:.0f} GFLOPS, {peak.bytes / 1e9:.0f} GB/s"
        )
    if html:
        with atomic_file(html) as file:
            file.write(render_page(model.name, headline, taken).encode())
    if trace:
        with atomic_file(trace) as file:
            file.write(json.dumps(chrome_trace(last_run, session.get_providers()[0])).encode())
    lines = [headline, "", *_by_kernel(taken, top), "", *_by_schedule(taken)]
    written = [f"Wrote {path}" for path in (html, trace) if path]
    (output.summary if written else output.result)(taken, [*lines, *written])


def _by_kernel(taken: "Profile", top: int) -> list[str]:
    slowest = sorted(taken.kernels, key=lambda kernel: -kernel.seconds)[:top]
    rows: list[tuple[str, ...]] = [("Step", *_COSTS, "Schedule", "Operators", "First node")]
    for kernel in slowest or taken.kernels:
        operators = abridged(list(dict.fromkeys(kernel.op_types)), 4)
        schedule = in_form(kernel.schedule, kernel.form)
        origin = schedule, operators, (kernel.nodes or [kernel.name])[0]
        rows.append((str(kernel.index), *_costs(taken, [kernel]), *origin))
    return table(rows, ">>>>>>><<<")


def _by_schedule(taken: "Profile") -> list[str]:
    groups: dict[str, list[Kernel]] = {}
    for kernel in taken.kernels:
        groups.setdefault(in_form(schedule_kind(kernel.schedule), kernel.form), []).append(kernel)
    ranked = sorted(groups.items(), key=lambda group: -sum(kernel.share for kernel in group[1]))
    rows = [(schedule, *_costs(taken, kernels)) for schedule, kernels in ranked]
    return table([("Schedule", *_COSTS), *rows], "<>>>>>>")


_COSTS = ("Time", "Share", "Calls", "GFLOPS", "GB/s", "Of peak")


def _costs(taken: "Profile", kernels: "list[Kernel]") -> tuple[str, ...]:
    seconds = sum(kernel.seconds for kernel in kernels)
    at_peak = sum((kernel.of_peak or 0) * kernel.seconds for kernel in kernels)
    of_peak = f"{at_peak / seconds:.0%}" if at_peak <= seconds else ">100%"
    return (
        duration(seconds),
        f"{sum(kernel.share for kernel in kernels):.1%}",
        str(sum(kernel.calls for kernel in kernels)),
        f"{sum(kernel.flops for kernel in kernels) / seconds / 1e9:.1f}",
        f"{sum(kernel.bytes for kernel in kernels) / seconds / 1e9:.1f}",
        of_peak if taken.peak else "-",
    )

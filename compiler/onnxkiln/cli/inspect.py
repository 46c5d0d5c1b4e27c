from collections import Counter
from collections.abc import Iterator, Mapping
from textwrap import wrap
from typing import Annotated, Any

from typer import Option

from onnxkiln.cli.flags import AnyModel, CompileFlags
from onnxkiln.cli.loading import refuse_compile_options
from onnxkiln.cli.output import Output, abridged, size, table
from onnxkiln.inspect.artifact import describe_artifact
from onnxkiln.session import is_artifact
from onnxkiln_runtime.artifact import Artifact
from onnxkiln_runtime.errors import InvalidArgument, Unsupported
from onnxkiln_runtime.log import Log


def inspect(
    model: AnyModel,
    flags: CompileFlags,
    output: Output,
    check: Annotated[bool, Option("--check", help="Verify every checksum of an artifact.")] = False,
    kernels: Annotated[bool, Option("--kernels", help="List each kernel.")] = False,
    no_compile: Annotated[
        bool, Option("--no-compile", help="Show only what the ONNX file holds, at once.")
    ] = False,
) -> None:
    """Show a model's inputs, outputs, operators and kernels.

    An ONNX model is compiled, through the cache. If it cannot be, the status is 1.
    """
    keywords = flags.keywords()
    if is_artifact(model):
        refuse_compile_options(model, keywords)
        artifact = Artifact(model)
        if check:
            artifact.check()
        facts = describe_artifact(artifact) | {"checked": check}
        output.result(facts, _lines(facts, kernels))
        return
    if check:
        raise InvalidArgument(f"--check verifies an artifact's checksums, and {model} has none")
    if no_compile and (keywords or kernels):
        raise InvalidArgument("--no-compile goes with neither --kernels nor a compile option")
    from onnxkiln.cache import compiled
    from onnxkiln.inspect.model import describe_model

    facts = describe_model(model)
    try:
        if facts["unsupported"]:
            raise Unsupported(f"{model} has operators that onnxkiln does not support")
        if not no_compile:
            with output.progress("Compiling"):
                artifact = compiled(model, {"target": "cpu"} | keywords, Log.default())
            facts |= describe_artifact(artifact)
    finally:  # What is known still helps when the model does not compile.
        output.result(facts, _lines(facts, kernels))


def _lines(facts: dict[str, Any], each_kernel: bool) -> Iterator[str]:
    if "opsets" in facts:
        yield f"Producer: {facts['producer'] or 'unknown'}"
        yield from _listing("Opsets", facts["opsets"])
    for side in ("inputs", "outputs"):
        yield side.capitalize()
        yield from table([_port_row(port) for port in facts[side]], "<<<<", indent="  ")
    if "operators" in facts:
        yield from _listing(f"Operators ({sum(facts['operators'].values())})", facts["operators"])
        yield "Unsupported" + ("" if facts["unsupported"] else ": none")
        for operator, nodes in facts["unsupported"].items():
            yield f"  {operator}: {abridged(nodes, 10)}"
    else:
        yield from _listing("Operators, by the kernels they are in", facts["kernel_operators"])
    if "kernels" not in facts:
        return
    steps, target = facts["kernels"], facts["target"]
    schedules = Counter("host" if step.host else step.schedule.partition(" ")[0] for step in steps)
    yield from _listing(f"Kernels ({len(steps)})", dict(schedules.most_common()))
    if each_kernel:
        rows = [(i, step.schedule, abridged(step.nodes, 4)) for i, step in enumerate(steps)]
        yield from table(rows, "><<", indent="  ")
    yield from _listing("Memory", {part: size(count) for part, count in facts["memory"].items()})
    yield f"Target: {target['kind']}, {target['triple']}, {target['cpu']}"
    yield f"Needs: {' '.join(target['features']) or 'no optional CPU feature'}"
    yield from _listing("Options", {k: v for k, v in facts["options"].items() if v not in ({}, [])})
    if facts.get("checked"):
        yield "Every checksum is right."


def _port_row(port: dict[str, Any]) -> tuple[str, ...]:
    sizes = ", ".join("?" if size is None else str(size) for size in port["shape"])
    shape = f"[{sizes}]" if port["type"].startswith("tensor") else ""
    return port["name"], port["type"], shape, "has a default" * port["has_default"]


def _listing(title: str, values: Mapping[str, object]) -> list[str]:
    # A no-break space keeps each name on the line of its value.
    items = ", ".join(f"{name} {value}".replace(" ", "\xa0") for name, value in values.items())
    lines = wrap(f"{title}: {items or 'none'}", 100, subsequent_indent="  ")
    return [line.replace("\xa0", " ") for line in lines]

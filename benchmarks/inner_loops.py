"""Rate each multiply instruction's inner loop with llvm-mca, for CPUs that are not at hand.

The limit is the time that the ports need for the loop's multiplies and sums alone.
It needs llvm-objdump and llvm-mca on PATH, of an LLVM that knows these CPUs.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import onnxkiln
from benchmarks.markdown import Table, figure
from benchmarks.operators.cases import Case, normal, weights
from onnxkiln.codegen.target import find_target
from onnxkiln_runtime.format.artifact import Artifact

_TURNS = 500
_LINE = re.compile(r"^ *([0-9a-f]+):\s+(\S.*?)\s*(?:<.*|(?://|# ).*)?$", re.MULTILINE)
_VECTOR = re.compile(r"(?:mm|\bv)\d+")
_JUMP = re.compile(r"^(?:j\w+|b\.\w+|cbn?z|tbn?z)\s.*?0x([0-9a-f]+)$")


class Loop(NamedTuple):
    cpu: str
    form: str
    arithmetic: tuple[str, ...]  # The first is the multiply.


LOOPS = (
    Loop("skylake", "float32", ("vfmadd",)),
    Loop("skylake", "int16", ("vpmaddwd", "vpaddd")),
    Loop("skylake", "int8", ("vpmaddubsw", "vpmaddwd", "vpaddd")),
    Loop("znver3", "int16", ("vpmaddwd", "vpaddd")),
    Loop("alderlake", "int16", ("vpdpwssd",)),
    Loop("alderlake", "int8", ("vpdpbusd",)),
    Loop("skylake-avx512", "int16", ("vpmaddwd", "vpaddd")),
    Loop("icelake-server", "int16", ("vpdpwssd",)),
    Loop("icelake-server", "int8", ("vpdpbusd",)),
    Loop("sapphirerapids", "bfloat16", ("vdpbf16ps",)),
    Loop("neoverse-n1", "float32", ("fmla",)),
    Loop("neoverse-n1", "int16", ("smlal",)),
    Loop("neoverse-n1", "int8", ("sdot",)),
    Loop("neoverse-n1", "float16", ("fmla",)),
    Loop("neoverse-v2", "float32", ("fmla",)),
    Loop("neoverse-v2", "int8", ("smmla",)),
    Loop("neoverse-v2", "bfloat16", ("bfmmla",)),
)


def compile_product(loop: Loop, artifact: Path) -> None:
    model = Case("MatMul", normal(240, 768), weights(768, 768)).model()
    onnxkiln.compile(model, artifact, cpu=loop.cpu, precision=loop.form)


def disassemble(artifact: Path) -> list[tuple[int, str]]:
    (library := artifact.with_suffix(".so")).write_bytes(Artifact(artifact).code)
    command = ["llvm-objdump", "--disassemble", "--no-show-raw-insn", str(library)]
    listing = subprocess.check_output(command, text=True)
    return [(int(address, 16), text) for address, text in _LINE.findall(listing)]


def innermost_loops(code: Sequence[tuple[int, str]]) -> Iterator[list[str]]:
    """Each without its jump back."""
    places, last_jump = {address: place for place, (address, _) in enumerate(code)}, -1
    for place, (_, text) in enumerate(code):
        if jump := _JUMP.match(text):
            if last_jump < (start := places.get(int(jump[1], 16), place)) < place:
                yield [text for _, text in code[start:place]]
            last_jump = place


def among(body: Sequence[str], mnemonics: Sequence[str]) -> dict[int, str]:
    return {k: text for k, text in enumerate(body) if any(name in text for name in mnemonics)}


def tile_size(body: Sequence[str], loop: Loop) -> tuple[int, int]:
    """The registers and instructions of its arithmetic. The whole tile's loop has the most."""
    arithmetic = among(body, loop.arithmetic).values()
    return len(set(_VECTOR.findall(" ".join(arithmetic)))), len(arithmetic)


def simulate(body: Sequence[str], loop: Loop) -> tuple[float, float]:
    """The cycles of one turn, and those for which its arithmetic holds the busiest port."""
    machine = [f"-mtriple={find_target(loop.cpu).triple}", f"-mcpu={loop.cpu}"]
    command = ["llvm-mca", *machine, f"-iterations={_TURNS}", "-json"]
    report = json.loads(subprocess.check_output(command, input="\n".join(body), text=True))
    (region,), arithmetic = report["CodeRegions"], among(body, loop.arithmetic)
    ports = defaultdict[int, float](float)
    for use in region["ResourcePressureView"]["ResourcePressureInfo"]:
        if use["InstructionIndex"] in arithmetic:
            ports[use["ResourceIndex"]] += use["ResourceUsage"]
    return region["SummaryView"]["TotalCycles"] / _TURNS, max(ports.values())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.inner_loops", description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="REGEX", help="such as 'neoverse'")
    wanted = "|".join(parser.parse_args(arguments).patterns)
    table = Table("CPU, form", "Instruction", "Multiplies", "Cycles", "Share of limit")
    print(table.header)
    for loop in LOOPS:
        if not re.search(wanted, name := f"{loop.cpu} {loop.form}"):
            continue
        with tempfile.TemporaryDirectory() as folder:
            compile_product(loop, artifact := Path(folder, "model.kiln"))
            bodies = innermost_loops(disassemble(artifact))
            body = max(bodies, key=lambda body: tile_size(body, loop))
        taken, limit = simulate(body, loop)
        count = len(among(body, loop.arithmetic[:1]))
        cells = [name, loop.arithmetic[0], str(count), figure(taken), f"{limit / taken:.0%}"]
        print(table.row(cells), flush=True)


if __name__ == "__main__":
    main()

"""Time published programs from end to end, on ONNX Runtime and on onnxkiln."""

import argparse
import os
import statistics
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.markdown import Table, figure

from . import environment

FOLDER = Path("~/.cache/onnxkiln-programs").expanduser()
PROGRAMS = [*environment.HUGGING_FACE_PROGRAMS, *environment.APPLICATIONS]
ROUNDS = 5
REST_SECONDS = 0.1  # For the other engine's threads to stop spinning.


def start(python, alias):
    command = [python, "-m", "benchmarks.programs.worker", FOLDER / "models"]
    variables = os.environ | environment.variables(python, alias=alias, real=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, cwd=environment.ROOT, env=variables, text=True, **pipes)


def seconds(worker, program):
    time.sleep(REST_SECONDS)
    print(program, file=worker.stdin, flush=True)
    if not (answer := worker.stdout.readline()):
        raise SystemExit(f"{program} failed")
    return float(answer)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.programs", description=__doc__)
    parser.add_argument("programs", nargs="*", help=f"some of {', '.join(PROGRAMS)}")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="of which the median counts")
    args = parser.parse_args()
    if not (python := FOLDER / "environment/bin/python").exists():
        requirements = [*environment.HUGGING_FACE, *environment.APPLICATIONS.values()]
        environment.create(python.parents[1], requirements)
    table = Table("Program", "ONNX Runtime ms", "onnxkiln ms", "Ratio")
    print(table.header)
    with ExitStack() as stack:
        workers = [stack.enter_context(start(python, alias)) for alias in (False, True)]
        for program in args.programs or PROGRAMS:
            rounds = [[seconds(one, program) for one in workers] for _ in range(args.rounds)]
            theirs, ours = map(statistics.median, zip(*rounds))
            cells = [figure(theirs, 1e3), figure(ours, 1e3), f"{theirs / ours:.2f}"]
            print(table.row([program, *cells]), flush=True)


if __name__ == "__main__":
    main()

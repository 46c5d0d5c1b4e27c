"""For each program that standard input names, prints the median seconds of a few runs."""

import statistics
import sys
import time
from contextlib import redirect_stdout
from functools import lru_cache
from pathlib import Path

from .run import load

ROUND_SECONDS = 0.25


@lru_cache(maxsize=1)
def warm(program):
    work = load(program, Path(sys.argv[1]))
    work()
    return work


def median_seconds(work):
    times = []
    while sum(times) < ROUND_SECONDS:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


if __name__ == "__main__":
    for line in sys.stdin:
        with redirect_stdout(sys.stderr):
            median = median_seconds(warm(line.strip()))
        print(median, flush=True)

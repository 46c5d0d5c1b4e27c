"""Four request threads on one session, against each way to arrange the threads by hand."""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import onnxkiln
from benchmarks.generation import FOLDER
from benchmarks.generation.clients import SharedCache
from benchmarks.markdown import Table, figure
from benchmarks.zoo import MAIN_FOLDER
from onnxkiln_runtime.system.cpu import usable_cores

REQUEST_THREADS = 4
GENERATION = "smollm2-int4"


def open_session(path, threads):
    options = onnxkiln.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxkiln.InferenceSession(path, options)


def request_maker(job):
    """The model, and what makes one thread's request to a session."""
    if job != GENERATION:
        name, case = job.split(":")
        feeds = dict(np.load(MAIN_FOLDER / name / f"{case}.npz"))
        return MAIN_FOLDER / name / "model.onnx", lambda session: partial(session.run, None, feeds)

    def complete(model):
        model.reset()
        logits = model.read(range(100, 132))
        for _ in range(16):
            logits = model.read([logits.argmax()])

    return FOLDER / job / "model.onnx", lambda session: partial(
        complete, SharedCache(onnxkiln, session)
    )


def serve(requests, seconds):
    """Each thread repeats its request. Gives requests a second, and the slowest over the median."""

    def repeat(request):
        times = []
        while not times or time.perf_counter() < start + seconds:
            before = time.perf_counter()
            request()
            times.append(time.perf_counter() - before)
        return times

    with ThreadPoolExecutor(len(requests)) as threads:
        start = time.perf_counter()
        times = [each for times in threads.map(repeat, requests) for each in times]
        rate = len(times) / (time.perf_counter() - start)
    return rate, max(times) / statistics.median(times)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    usual = ["minilm:b1s16", "minilm:b1s128", "resnet18:b1", GENERATION]
    parser.add_argument("jobs", nargs="*", default=usual, help=f"MODEL:CASE, or {GENERATION}")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each arrangement and round")
    parser.add_argument("--rounds", type=int, default=3, help="the median counts")
    args, cores = parser.parse_args(), usable_cores()
    counts = [count for count in range(1, REQUEST_THREADS + 1) if cores % count == 0]
    titles = (f"{count} x {cores // count} threads" for count in counts)
    table = Table("Requests a second", *titles, "One session", "Share", "Slowest / median")
    print(table.header)
    for job in args.jobs:
        path, make = request_maker(job)
        by_hand = [[make(open_session(path, cores // n)) for _ in range(n)] for n in counts]
        arrangements = [*by_hand, list(map(make, [open_session(path, 0)] * REQUEST_THREADS))]
        for requests in arrangements:
            serve(requests, args.seconds / 4)
        rounds = [[serve(x, args.seconds) for x in arrangements] for _ in range(args.rounds)]
        rates, spreads = np.median(rounds, 0).T
        cells = *map(figure, rates), f"{rates[-1] / rates[:-1].max():.0%}", f"{spreads[-1]:.2f}"
        print(table.row([job, *cells]), flush=True)


if __name__ == "__main__":
    main()

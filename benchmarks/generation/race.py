"""Time text generation. Each engine runs the same loop in a process of its own, in turns."""

import argparse
import importlib
import statistics
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from benchmarks.generation import FOLDER
from benchmarks.generation.clients import (
    GrowingCache,
    LlamaCpp,
    SharedCache,
    beam_search,
    log_softmax,
)
from benchmarks.markdown import Table, figure

ENGINES = OURS, ONNX_RUNTIME, LLAMA_CPP = "onnxkiln", "onnxruntime", "llama.cpp"
NEW_TOKENS, SEARCH_STEPS = 32, 48
WHISPER_OPENING = (50258, 50259, 50359, 50363)  # Transcribe English, with no timestamps.


@cache
def session(engine, path, threads):
    api = importlib.import_module(engine)
    options = api.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return api.InferenceSession(str(path), options)


@cache
def language_model(engine, path, threads):
    if engine == LLAMA_CPP:
        return LlamaCpp(path.parent / "llama-cpp", threads)
    client = SharedCache if path.name.endswith("int4") else GrowingCache
    return client(importlib.import_module(engine), session(engine, path / "model.onnx", threads))


def complete(engine, folder, threads, *, name, prompt, greedy):
    """Goes on from a prompt with its own choices, or else with the tokens of the text."""
    model = language_model(engine, folder / name, threads)
    text = np.load(folder / "tokens" / "smollm2.npy")
    model.reset()
    tokens, times, logits = text[:prompt], [], []
    for position in range(prompt, prompt + NEW_TOKENS + 1):
        start = time.perf_counter()
        logits.append(model.read(tokens))
        tokens = [logits[-1].argmax() if greedy else text[position]]
        times.append(time.perf_counter() - start)
    seconds = {
        f"prompt of {prompt}": times[0],
        f"token after {prompt}": statistics.median(times[1:]),
    }
    return seconds, np.argmax(logits, -1) if greedy else np.array(logits)


def search(engine, folder, threads, *, name, beams):
    parts = ("encoder_model.onnx", "decoder_model_merged.onnx")
    encoder, decoder = (session(engine, folder / name / part, threads) for part in parts)
    if name == "whisper-tiny":
        sound = np.random.default_rng(0).normal(0, 0.3, (1, 80, 3000)).astype(np.float32)
        source, opening = {"input_features": sound}, WHISPER_OPENING
    else:
        ids = np.load(folder / "tokens" / "t5-small.npy")[None, :128]
        source, opening = {"input_ids": ids, "attention_mask": np.ones_like(ids)}, (0,)
    start = time.perf_counter()
    tokens = beam_search(encoder, decoder, source, opening, beams, SEARCH_STEPS)
    return {"greedy" if beams == 1 else f"{beams} beams": time.perf_counter() - start}, tokens


def jobs(name, prompts):
    if name.startswith("smollm2"):
        greedy = name == "smollm2"
        return [partial(complete, name=name, prompt=n, greedy=greedy) for n in prompts]
    return [partial(search, name=name, beams=n) for n in ((1, 4) if "whisper" in name else (4,))]


def divergence(expected, found):
    """Kullback-Leibler's, in nats, averaged over the positions."""
    p, q = log_softmax(expected.astype(np.float64)), log_softmax(found.astype(np.float64))
    return (np.exp(p) * (p - q)).sum(-1).mean()


def race(name, args, table):
    engines = ENGINES if name == "smollm2-int4" else ENGINES[:2]
    with ExitStack() as stack:
        workers = {
            e: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for e in engines
        }

        def run(engine, job, **changes):
            return (
                workers[engine].submit(job, engine, args.folder, args.threads, **changes).result()
            )

        for job in jobs(name, args.prompts):
            times, results = defaultdict(lambda: defaultdict(list)), {}
            for engine in engines * args.rounds:
                seconds, results[engine] = run(engine, job)
                for what, value in seconds.items():
                    times[what][engine].append(value)
            if name == "smollm2-int4":
                _, exact = run(ONNX_RUNTIME, job, name="smollm2")
                check = "KL " + ", ".join(f"{divergence(exact, results[e]):.3f}" for e in engines)
            else:
                check = "same tokens" if np.array_equal(*results.values()) else "OTHER TOKENS"
            for what, each in times.items():
                best = {engine: min(values) for engine, values in each.items()}
                ratio = min(best[peer] for peer in engines[1:]) / best[OURS]
                cells = [figure(best.get(engine), 1e3) for engine in ENGINES]
                print(table.row([f"{name}, {what}", *cells, f"{ratio:.2f}", check]), flush=True)


def main():
    models = ["smollm2-int4", "smollm2", "whisper-tiny", "t5-small"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"of {', '.join(models)}")
    parser.add_argument("--folder", type=Path, default=FOLDER)
    parser.add_argument("--prompts", type=int, nargs="+", default=[256, 2000], metavar="LENGTH")
    parser.add_argument("--rounds", type=int, default=3, help="the best one counts")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    if unknown := set(args.names).difference(models):
        parser.error(f"unknown model {', '.join(unknown)}")
    table = Table("Milliseconds", *ENGINES, "Ratio", "Check")
    print(table.header)
    for name in args.names or models:
        race(name, args, table)

"""Calibrate a classifier on a few real inputs, and compare its labels on some hundreds more.

`digits` is the tutorials' model, on handwritten digits. `distilbert` is the zoo's sentiment model,
on sentences of Python's language reference. They are neutral, so many lie near its boundary.
"""

import argparse
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import onnxkiln
from benchmarks.markdown import Table
from benchmarks.tuning import model_folder
from benchmarks.zoo.cases import Array, Feeds
from benchmarks.zoo.fetch import download
from onnxkiln.difference import relative_error

DIGITS = Path(__file__).parents[2] / "tutorials" / "digits"
SAMPLES, MOST_INPUTS = 8, 400


def digits() -> tuple[Path, list[Feeds]]:
    images = np.load(DIGITS / "images.npz")["images"]
    return DIGITS / "model.onnx", [{"images": image[None]} for image in images]


def distilbert() -> tuple[Path, list[Feeds]]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(
        download("distilbert/distilbert-base-uncased", "tokenizer.json")
    )
    encoder = tokenizer.compile()
    prose = " ".join(" ".join(topics.values()).split())
    sentences = dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z ,]{40,200}\.", prose))
    rows = (np.array([encoder.encode(sentence).ids], np.int64) for sentence in sentences)
    inputs = [{"input_ids": ids, "attention_mask": np.ones_like(ids)} for ids in rows]
    return model_folder("distilbert") / "model.onnx", inputs


CLASSIFIERS: dict[str, Callable[[], tuple[Path, list[Feeds]]]] = {
    "digits": digits,
    "distilbert": distilbert,
}


def batched(inputs: list[Feeds]) -> Feeds:
    """Shorter rows are padded with zeros."""

    def joined(arrays: list[Array]) -> Array:
        shape = np.max([array.shape for array in arrays], axis=0)
        return np.concatenate([np.pad(x, [(0, n) for n in shape - x.shape]) for x in arrays])

    return {name: joined([feeds[name] for feeds in inputs]) for name in inputs[0]}


def scores(model: Path, inputs: list[Feeds], /, **options: Any) -> Array:
    with tempfile.TemporaryDirectory() as folder:
        made = onnxkiln.compile(model, Path(folder, "model.kiln"), **options)
        session = onnxkiln.InferenceSession(made.path)
    return np.concatenate([session.run(None, feeds)[0] for feeds in inputs])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.precision.labels", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(CLASSIFIERS)}")
    parser.add_argument("--budgets", type=float, nargs="+", default=[1e-3, 3e-2], metavar="E")
    args = parser.parse_args()
    if unknown := set(args.names) - CLASSIFIERS.keys():
        parser.error(f"there is no classifier {min(unknown)}")
    titles = "Inputs", "Labels changed", "Error of all", "Median", "Over twice the budget"
    print((table := Table("Model, budget", *titles)).header)
    for name in args.names or CLASSIFIERS:
        model, inputs = CLASSIFIERS[name]()
        samples, fresh = inputs[:SAMPLES], inputs[SAMPLES:][:MOST_INPUTS]
        exact = scores(model, fresh)
        for budget in args.budgets:
            cheap = scores(model, fresh, max_error=budget, inputs=batched(samples))
            changed = np.count_nonzero(cheap.argmax(axis=1) != exact.argmax(axis=1))
            each = np.array(list(map(relative_error, cheap, exact)))
            errors = (f"{x:.1e}" for x in (relative_error(cheap, exact), np.median(each)))
            cells = len(fresh), changed, *errors, np.count_nonzero(each > 2 * budget)
            print(table.row([f"{name}, {budget:g}", *map(str, cells)]), flush=True)


if __name__ == "__main__":
    main()

"""Runs programs on whatever `import onnxruntime` gives, and saves each one's output."""

import argparse
import sys
from pathlib import Path

import numpy as np

from . import applications, hugging_face


def load(program, models):
    models.mkdir(parents=True, exist_ok=True)
    return (vars(applications) | vars(hugging_face))[program](models)


def flat(outputs):
    return np.concatenate([np.ravel(np.asarray(output)) for output in outputs])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="a folder for exported models")
    parser.add_argument("output", help="an .npz file")
    parser.add_argument("programs", nargs="+")
    args = parser.parse_args()
    outputs = {name: flat(load(name, args.models)()) for name in args.programs}
    np.savez(args.output, engine=sys.modules["onnxruntime"].InferenceSession.__module__, **outputs)


if __name__ == "__main__":
    main()

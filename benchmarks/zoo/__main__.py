"""Build a zoo: DIR/NAME/model.onnx and DIR/NAME/CASE.npz, whose keys are input names."""

import argparse
import sys
import time
import traceback
from pathlib import Path

from benchmarks.zoo import MAIN_FOLDER, PADDED_FOLDER, SECOND_FOLDER, main, padded, second
from benchmarks.zoo.cases import ensure


def build() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: every model")
    parser.add_argument("--second", action="store_true", help="build the second zoo")
    parser.add_argument("--padded", action="store_true", help="build the encoders for padding")
    parser.add_argument("--out", type=Path, help=f"default: {MAIN_FOLDER}, or one beside it")
    args = parser.parse_args()
    models, folder = (second.MODELS, SECOND_FOLDER) if args.second else (main.MODELS, MAIN_FOLDER)
    if args.padded:
        models, folder = padded.MODELS, PADDED_FOLDER
    if unknown := [name for name in args.names if name not in models]:
        parser.error(f"unknown model {', '.join(unknown)}; choose from {', '.join(models)}")
    failed = []
    for name in args.names or models:
        start = time.monotonic()
        try:
            path = ensure(name, models[name], args.out or folder)
        except Exception:  # One unavailable model should not cost the others.
            traceback.print_exc()
            failed.append(name)
        else:
            size, seconds = path.stat().st_size / 1e6, time.monotonic() - start
            print(f"ready: {name} ({size:.1f} MB, {seconds:.0f} s)", flush=True)
    if failed:
        print(f"failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(build())

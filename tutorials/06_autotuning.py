"""Tune a model for two batch sizes, and compile with what was found."""

import tempfile
from pathlib import Path

import numpy as np

import onnxkiln

MODEL = Path(__file__).parent / "digits" / "model.onnx"
images = np.load(MODEL.with_name("images.npz"))["images"]
inputs = [{"images": images[:1]}, {"images": images[:64]}]

with tempfile.TemporaryDirectory() as folder:
    # Keep this file: it is all that tuning produces, and a second run goes on from it.
    records = Path(folder, "digits.jsonl")

    # Leave out `trials` to use all of `seconds`.
    result = onnxkiln.tune(MODEL, records, inputs=inputs, seconds=300, trials=8)
    print(f"{result.trials} trials in {result.seconds:.0f} s on {result.hardware.name}")
    for kernel in result.kernels:
        if kernel.changes:
            gain = kernel.before / kernel.after
            print(f"  {kernel.nodes[0]}, inputs {kernel.inputs}: {gain:.2f}x with {kernel.changes}")
    for feeds, (before, after) in zip(inputs, result.runs):
        print(f"Batch {len(feeds['images'])}: {before * 1e6:.1f} us, now {after * 1e6:.1f} us")

    made = onnxkiln.compile(MODEL, Path(folder, "tuned.kiln"), records=records)
    print(f"The records match {made.records.matched} kernels, and change {made.records.tuned}")
    tuned = onnxkiln.InferenceSession(made.path)

# The artifact still serves every size. Each kernel takes the winner of the nearest tuned size.
untuned, feeds = onnxkiln.InferenceSession(MODEL), {"images": images[:23]}
np.testing.assert_allclose(tuned.run(None, feeds), untuned.run(None, feeds), atol=1e-4)
print("A batch of 23 gives the same results as the untuned model")

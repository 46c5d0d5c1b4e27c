"""Compile a trained digit classifier, run it on images it has never seen, and time it."""

import tempfile
import timeit
from pathlib import Path

import numpy as np

import onnxkiln
import onnxkiln_runtime

DIGITS = Path(__file__).parent / "digits"
images, labels = np.load(DIGITS / "images.npz")["images"], np.load(DIGITS / "labels.npy")

with tempfile.TemporaryDirectory() as folder:
    # Compile once. `onnxkiln compile model.onnx -o digits.kiln` does the same.
    artifact = Path(folder, "digits.kiln")
    summary = onnxkiln.compile(DIGITS / "model.onnx", artifact)
    print(f"Compiled {summary.nodes} nodes to {summary.kernels} kernels in {summary.seconds:.1f} s")

    # The artifact needs only the runtime, which has ONNX Runtime's API.
    session = onnxkiln_runtime.InferenceSession(artifact)

(probabilities,) = session.run(None, {"images": images})
predictions = probabilities.argmax(axis=1)

print()
for row in range(8):
    lines = ("".join(" .:*#"[round(4 * p)] for p in image[0, row]) for image in images[:8])
    print(" ".join(lines))
print(" ".join(f"{digit:^8}" for digit in predictions[:8]))
print(f"\nCorrect: {np.sum(predictions == labels)} of {len(labels)}")

# One artifact serves every batch size.
for batch in (1, len(images)):
    feeds = {"images": images[:batch]}
    seconds = np.median(timeit.repeat(lambda: session.run(None, feeds), number=1, repeat=100))
    print(f"Batch of {batch}: {seconds * 1e6:.0f} us")

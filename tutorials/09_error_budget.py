"""Compile to an error budget, and check the result on inputs that the compiler did not see."""

import tempfile
from pathlib import Path

import numpy as np

import onnxkiln

MODEL = Path(__file__).parent / "digits" / "model.onnx"
images = np.load(MODEL.with_name("images.npz"))["images"]
labels = np.load(MODEL.with_name("labels.npy"))

# The compiler measures errors on the sample, and takes its sizes as the usual ones.
sample, unseen = {"images": images[:32]}, {"images": images[32:]}
(exact,) = onnxkiln.InferenceSession(MODEL).run(None, unseen)
print(f"float32: {np.sum(exact.argmax(axis=1) == labels[32:])} of {len(exact)} correct")

with tempfile.TemporaryDirectory() as folder:
    for budget in (1e-4, 1e-3, 1e-2):
        made = onnxkiln.compile(
            MODEL, Path(folder, f"{budget}.kiln"), inputs=[sample], max_error=budget
        )
        forms = ", ".join(f"{form} {share:.0%}" for form, share in made.precision.work.items())
        print(f"Budget {budget:g}: {made.size} bytes; {forms}")

        (probabilities,) = onnxkiln.InferenceSession(made.path).run(None, unseen)
        error = np.linalg.norm(probabilities - exact) / np.linalg.norm(exact)
        correct = np.sum(probabilities.argmax(axis=1) == labels[32:])
        print(f"  error {made.precision.error:.1e} on the sample, and {error:.1e} on the others")
        print(f"  {correct} of {len(exact)} correct")

    # With no search, one form goes wherever it applies. The inputs only measure what it costs.
    made = onnxkiln.compile(MODEL, Path(folder, "int8.kiln"), inputs=[sample], precision="int8")
    print(f"int8 everywhere: error {made.precision.error:.1e} on the sample")

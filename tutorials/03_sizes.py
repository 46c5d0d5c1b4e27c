"""Leave a size dynamic, or fix it."""

import tempfile
import timeit
from pathlib import Path

import numpy as np

import onnxkiln

MODEL = Path(__file__).parent / "digits" / "model.onnx"
images = np.load(MODEL.with_name("images.npz"))["images"]

with tempfile.TemporaryDirectory() as folder:
    # By default a size that the model leaves dynamic stays so, and nothing compiles at run time.
    onnxkiln.compile(MODEL, Path(folder, "any.kiln"))
    dynamic = onnxkiln.InferenceSession(Path(folder, "any.kiln"))

    # A fixed size is folded into the code. On the command line: --dim batch=4.
    onnxkiln.compile(MODEL, Path(folder, "four.kiln"), dims={"batch": 4})
    fixed = onnxkiln.InferenceSession(Path(folder, "four.kiln"))

for batch in (0, 1, 7, 360):
    (probabilities,) = dynamic.run(None, {"images": images[:batch]})
    print(f"{images[:batch].shape} -> {probabilities.shape}")

feeds = {"images": images[:4]}
np.testing.assert_allclose(fixed.run(None, feeds), dynamic.run(None, feeds), atol=1e-6)
for session in (dynamic, fixed):
    seconds = min(timeit.repeat(lambda: session.run(None, feeds), number=1, repeat=1000))
    print(f"Compiled for {session.get_inputs()[0].shape}: {seconds * 1e6:.1f} us for 4 images")

try:
    fixed.run(None, {"images": images[:5]})
except onnxkiln.OnnxKilnError as error:
    print(f"Another size is refused: {error}")

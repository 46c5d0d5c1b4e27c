"""Deploy a model with the thin runtime, and as a library that a C program calls."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import onnxkiln
from onnxkiln.export import export

DIGITS = Path(__file__).parent / "digits"
image, label = np.load(DIGITS / "images.npz")["images"][:1], np.load(DIGITS / "labels.npy")[0]

# Where this runs, `pip install ./runtime` is enough: it brings NumPy and nothing else.
PYTHON_PROGRAM = """
import sys, numpy, onnxkiln_runtime
image = numpy.frombuffer(sys.stdin.buffer.read(), numpy.float32).reshape(1, 1, 8, 8)
(probabilities,) = onnxkiln_runtime.InferenceSession("digits.kiln").run(None, {"images": image})
print(probabilities.argmax())
"""

C_PROGRAM = r"""
#include <stdio.h>
#include "kiln_digits.h"

int main(void) {
    float image[64];
    if (fread(image, sizeof image, 1, stdin) != 1) return 1;

    kiln_digits *model = kiln_digits_open("kiln_digits.weights", 0);
    kiln_digits_tensor input = {image, {1, 1, 8, 8}}, output;
    if (!model || kiln_digits_run(model, &input, &output)) {
        fprintf(stderr, "%s\n", kiln_digits_error());
        return 1;
    }
    const float *probabilities = output.data;
    int best = 0;
    for (int digit = 1; digit < output.shape[1]; digit++)
        if (probabilities[digit] > probabilities[best]) best = digit;
    printf("%d\n", best);

    kiln_digits_release(model, &output);
    kiln_digits_close(model);
}
"""

with tempfile.TemporaryDirectory() as folder:
    # For other machines, name the oldest CPU among them, as in cpu="x86-64-v3" or cpu="aarch64".
    summary = onnxkiln.compile(DIGITS / "model.onnx", Path(folder, "digits.kiln"))
    print(f"The artifact has {summary.size} bytes and needs {' '.join(summary.features)}")

    # The same as `onnxkiln export digits.kiln -o FOLDER`.
    files = export(Path(folder, "digits.kiln"), folder)
    print("Exported", ", ".join(file.name for file in files))
    Path(folder, "main.c").write_text(C_PROGRAM)
    build = ["cc", "main.c", "-L.", "-lkiln_digits", "-Wl,-rpath,$ORIGIN", "-o", "main"]
    subprocess.run(build, cwd=folder, check=True)

    for language, command in (
        ("Python", [sys.executable, "-c", PYTHON_PROGRAM]),
        ("C", ["./main"]),
    ):
        digit = int(subprocess.check_output(command, cwd=folder, input=image.tobytes()))
        print(f"From {language}, the image of a {label} is a {digit}")
        assert digit == label

"""Compile for a GPU, see what runs where, and keep tensors on the device.

It uses CUDA if there is an NVIDIA GPU, and else any WebGPU adapter, even a software one:

    uv run --extra cuda --extra webgpu tutorials/07_gpu.py
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import onnxkiln

MODEL = Path(__file__).parent / "digits" / "model.onnx"
images = np.load(MODEL.with_name("images.npz"))["images"]
target = "cuda" if "CUDAExecutionProvider" in onnxkiln.get_available_providers() else "webgpu"

with tempfile.TemporaryDirectory() as folder:
    # Compiling needs no GPU. On the command line: --target webgpu.
    artifact = onnxkiln.compile(MODEL, Path(folder, "digits.kiln"), target=target).path
    try:
        session = onnxkiln.InferenceSession(artifact)
    except onnxkiln.OnnxKilnError as error:  # It says what to install.
        sys.exit(str(error))

print(f"Running on {session.get_providers()[0]}")
for step in session.manifest.steps:
    print(f"  {step.schedule:<12} {' '.join(step.op_types)}")

(on_gpu,) = session.run(None, {"images": images})
(on_cpu,) = onnxkiln.InferenceSession(MODEL).run(None, {"images": images})
np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-4)
print(f"Largest difference from the CPU: {np.abs(on_gpu - on_cpu).max():.1e}")

# With a binding, neither the input nor the output crosses to the host.
binding = session.io_binding()
binding.bind_ortvalue_input("images", onnxkiln.OrtValue.ortvalue_from_numpy(images[:5], target))
binding.bind_output("probabilities", target)
session.run_with_iobinding(binding)
(result,) = binding.get_outputs()
print(f"{result.shape()} on {result.device_name()}; digits: {result.numpy().argmax(1)}")
session.close()

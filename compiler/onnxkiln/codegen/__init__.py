"""Code generation: the only part of onnxkiln that imports TVM."""

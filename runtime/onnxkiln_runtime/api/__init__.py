"""ONNX Runtime's interface: sessions, options, values and providers."""

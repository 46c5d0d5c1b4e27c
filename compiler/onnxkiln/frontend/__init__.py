"""Turns an ONNX model into the IR."""

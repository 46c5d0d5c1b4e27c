"""Reads a model's files, tensors and graphs."""

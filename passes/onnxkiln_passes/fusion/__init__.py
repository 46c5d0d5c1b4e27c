"""Passes that group nodes into kernels."""

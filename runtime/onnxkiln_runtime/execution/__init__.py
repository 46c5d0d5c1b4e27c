"""Runs an artifact's native code."""

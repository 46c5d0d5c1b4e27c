"""Finds a model's artifact in a compiler's cache, where there is no compiler."""

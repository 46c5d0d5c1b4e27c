"""Compares a model's results with a reference, and traces a difference to its cause."""

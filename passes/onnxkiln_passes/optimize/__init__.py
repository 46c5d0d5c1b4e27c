"""Passes that remove or reorder work."""

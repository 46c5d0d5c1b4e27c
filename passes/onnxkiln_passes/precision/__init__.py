"""Passes that decide the types in which products are computed."""

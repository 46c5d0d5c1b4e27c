"""Walks a graph, finds what each node means, and calls that."""

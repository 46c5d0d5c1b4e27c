"""Operators that make, move, combine and order elements."""

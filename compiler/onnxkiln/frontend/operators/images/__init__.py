"""Operators on pixels and boxes."""

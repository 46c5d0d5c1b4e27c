"""Timing engines against each other, and comparing their results."""

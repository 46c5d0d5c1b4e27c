"""Gives kernels cheaper forms: one that is named, or those that fit an error budget."""

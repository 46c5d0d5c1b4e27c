"""A model's inputs: read from files, or made up from a seed."""

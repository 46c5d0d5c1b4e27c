"""A model's inputs for the command line: read from files, or made up from a seed."""

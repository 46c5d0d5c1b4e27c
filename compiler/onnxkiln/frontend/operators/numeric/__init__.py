"""Linear algebra, signals and random numbers."""

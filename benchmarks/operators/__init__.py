"""A sweep of single operators, small and large."""

"""Branches and loops over any values, and the blame for an error inside them."""

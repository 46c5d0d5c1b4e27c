"""Hand-written loops, for ops whose elements are not independent."""

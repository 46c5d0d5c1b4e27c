"""Greedy and beam search, as one loop over a decoder's graph."""

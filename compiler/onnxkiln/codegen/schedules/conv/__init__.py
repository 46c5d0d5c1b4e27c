"""Convolutions that are not computed as one matrix product."""

"""Tuning records: what the tuner writes, and what a compile takes from them."""

"""Runs GPU artifacts: one layer that plans memory and launches, over a driver for each target."""

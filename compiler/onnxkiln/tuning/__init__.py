"""Searches the knobs of the schedules for the fastest kernels on one kind of hardware."""

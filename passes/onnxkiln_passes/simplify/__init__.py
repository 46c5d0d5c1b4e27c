"""Passes that make a program smaller and plainer, and change no result."""

"""The operators that run in Python, as host steps."""

"""The operating system and the processor."""

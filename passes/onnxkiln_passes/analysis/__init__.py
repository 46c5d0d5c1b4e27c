"""Facts about a program that passes ask for. Nothing here changes it."""

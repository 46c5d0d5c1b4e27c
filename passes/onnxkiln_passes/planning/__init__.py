"""Decides when each kernel runs, and in what memory."""

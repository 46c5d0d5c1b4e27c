"""The instructions that multiply, one record each."""

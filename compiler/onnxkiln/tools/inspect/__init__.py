"""Facts about a model or an artifact, as plain data."""

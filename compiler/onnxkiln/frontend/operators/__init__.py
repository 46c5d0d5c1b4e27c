"""The converters. Every module here is imported to fill the registry."""

"""Generators for the files in docs/."""

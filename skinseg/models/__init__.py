"""The model types and their common interface."""

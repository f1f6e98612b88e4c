"""Labelled images: pairing, label formats and validation."""

"""Tracking faces and smoothing scores across video frames."""

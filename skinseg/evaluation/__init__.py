"""Scoring predictions against labels: rates, confidence intervals and groups."""

"""The report of a finished experiment: statistical analysis, figures and an HTML page."""

"""Network training. This is the only package that imports torch."""

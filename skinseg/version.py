"""The package version, in a separate module so that any layer can import it without an import cycle."""

__version__ = "0.3.0"

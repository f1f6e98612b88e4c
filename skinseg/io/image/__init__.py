"""Reading and encoding still images."""

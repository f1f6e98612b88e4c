"""The recipe of the bundled `network-large`."""

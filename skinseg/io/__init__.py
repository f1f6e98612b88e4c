"""File, image and video input and output. This package does not depend on the models."""

"""The convolutional network: inference, export and training."""

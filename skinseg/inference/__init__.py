"""Inference on batches of files and on videos: input discovery, task execution and output writing."""

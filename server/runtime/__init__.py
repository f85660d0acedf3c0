"""Loaded models, their versions, and the batching of requests."""

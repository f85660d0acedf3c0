"""Exports from the ranks of a training job."""

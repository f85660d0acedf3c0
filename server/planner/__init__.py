"""Placement, and estimates of memory, hit rate and speed."""

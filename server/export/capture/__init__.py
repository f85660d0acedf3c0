"""Captures the dense part as a graph."""

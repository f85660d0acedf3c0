"""Runs a dense graph. Each back end is one file."""

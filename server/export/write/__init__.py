"""Writes a bundle's files, and publishes them."""

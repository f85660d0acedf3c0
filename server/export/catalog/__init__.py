"""Adds a catalog of items to a bundle that is being exported."""

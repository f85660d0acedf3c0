"""Checks that a bundle answers as its model does."""

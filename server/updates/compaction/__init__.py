"""Folds a version's updates into new table files, and evicts rows of virtual tables."""

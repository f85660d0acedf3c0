"""Reads traces of real traffic."""

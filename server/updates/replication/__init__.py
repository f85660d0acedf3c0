"""Keeps the update logs of several servers equal."""

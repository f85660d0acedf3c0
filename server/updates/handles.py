"""Handles that earlier releases have pickled name their class in this module."""

from .snapshots.handles import SnapshotTable

__all__ = ["SnapshotTable"]

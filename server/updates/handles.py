"""Handles that earlier releases have pickled name their classes in this module."""

from .snapshots.handles import SnapshotTable, _Ids

__all__ = ["SnapshotTable", "_Ids"]

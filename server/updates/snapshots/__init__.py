"""Snapshots, and handles on their tables."""

from .snapshot import Snapshot

__all__ = ["Snapshot"]  # Handles that earlier releases have pickled name it here.

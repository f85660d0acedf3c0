"""Live updates: the log, overlays, compaction, eviction and snapshots. Nothing here needs torch."""

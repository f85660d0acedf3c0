"""The dense part's graph: its stored form, its form in memory, and the passes over it."""

"""The manual: its examples run, and its links and names exist."""

"""One model-based test of the whole server: seeded operations and faults, held against an oracle."""

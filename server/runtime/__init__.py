"""A request's way: check, batch, look up, score, reply. `pipeline.py` tells it."""

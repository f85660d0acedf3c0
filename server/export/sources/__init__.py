"""Reads a table's rows from arrays, Parquet files and checkpoints."""

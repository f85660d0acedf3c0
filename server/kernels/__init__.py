"""Kernels look up and pool the rows of shards. `native/` holds the C++."""

"""Where a table's rows come from: arrays, Parquet files and checkpoints."""

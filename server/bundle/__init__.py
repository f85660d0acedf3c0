"""The on-disk format: manifest, row encodings, table files and the dense graph."""

"""Models of two outside libraries, unchanged, as a test of export. docs/models.md has the results."""

"""`coldrow sync`: keeps a host's model folders in step with a source."""

"""`coldrow demo`."""
